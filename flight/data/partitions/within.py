"""Draws within each client's images: its hold-out, and the labels that it keeps."""

from collections import Counter

import numpy as np

from flight.data.checks import listed
from flight.data.images import ImageData
from flight.data.partitions.groups import Units, at
from flight.data.partitions.subsets import holdout_count, labelled_subset, spread_sample
from flight.errors import SetupError

# Each client's ascending indices into the training set, by its name.
Parts = dict[str, np.ndarray]


def hold_out(
    data: ImageData, parts: Parts, fraction: float, generator: np.random.Generator
) -> tuple[Parts, list[np.ndarray]]:
    """What each client trains on, and what it keeps back. A group that several clients share is trained on."""
    labels = data.train.labels.numpy()
    owners = Counter(group for part in parts.values() for group in set(at(data.groups, part) or ()) - {None})
    kept, held, single = {}, [], []
    for name, part in parts.items():
        free = part if data.groups is None else part[[owners[data.groups[index]] < 2 for index in part]]
        units = Units(labels[free], at(data.groups, free))
        if len(units) < 2:
            single.append(name)
            continue
        chosen = spread_sample(labels[free[units.heads]], holdout_count(len(units), fraction), generator)
        held.append(free[units.members(chosen)])
        kept[name] = np.setdiff1d(part, held[-1])
    if single:
        needed = "images" if data.groups is None else "groups of its own"
        raise SetupError(
            f"partition.holdout needs two {needed} on each client, and these have fewer: {listed(single)}. "
            "Use fewer clients, or set partition.holdout=0."
        )
    return kept, held


def keep_labelled(data: ImageData, parts: Parts, fraction: float, seed: int, notes: list[str]) -> Parts:
    """That fraction of each class on each client. One client's draw does not depend on the others."""
    if isinstance(fraction, bool) or not 0 < fraction <= 1:
        raise SetupError(f"labelled={fraction!r}: use a fraction above 0 and up to 1, such as 0.1.")
    labels = data.train.labels.numpy()
    if bare := [name for name, part in parts.items() if not (labels[part] >= 0).any()]:
        raise SetupError(
            f"labelled={fraction} needs labels on every client, and these have none: {listed(bare)}. "
            "Label some of their images, or withhold them with partition.unseen."
        )
    kept = {name: part[labelled_subset(labels[part], fraction, seed).numpy()] for name, part in parts.items()}
    before = sum(int((labels[part] >= 0).sum()) for part in parts.values())
    notes.append(
        f"labelled={fraction} keeps {sum(map(len, kept.values()))} of the clients' {before} labelled images, "
        "with at least one of each class that a client has."
    )
    return kept
