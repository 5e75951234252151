"""Dealing the training images to clients."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from flight.core.seeding import rng
from flight.data.checks import check_fraction, check_unused, listed
from flight.data.images import ImageData, ImageSet, refuse_doubtful_layout
from flight.data.partitions import dirichlet
from flight.data.partitions.subsets import holdout_count, labelled_subset, shuffled_groups, spread_sample
from flight.errors import SetupError, check_choice, check_count, check_flag, check_positive

_SETTINGS = {
    "iid": (),
    "classes": ("per_client", "allow_unused_classes"),
    "dirichlet": ("alpha", "min_size", "sizes"),
    "natural": (),
}


@dataclass(frozen=True, eq=False)
class Partition:
    """Each client's images.

    `counts` (clients, classes) and `sizes` describe `train`; unlabelled images count in `sizes` only.
    `assignment`, `holdout_assignment` and `set_aside` are indices into the training set.
    """

    train: list[ImageSet] = field(repr=False)
    holdout: list[ImageSet] | None = field(repr=False)
    names: list[str]
    classes: list[str]
    counts: np.ndarray = field(repr=False)
    assignment: list[np.ndarray] = field(repr=False)
    holdout_assignment: list[np.ndarray] | None = field(repr=False)
    set_aside: np.ndarray = field(repr=False)
    notes: list[str]

    @property
    def sizes(self) -> list[int]:
        return [len(indices) for indices in self.assignment]

    def record(self) -> dict[str, Any]:
        """Everything but the pixels, for JSON."""
        held = self.holdout_assignment
        return {
            "clients": self.names,
            "classes": self.classes,
            "sizes": self.sizes,
            "counts": self.counts.tolist(),
            "assignment": [indices.tolist() for indices in self.assignment],
            "holdout": None if held is None else [indices.tolist() for indices in held],
            "set_aside": self.set_aside.tolist(),
            "notes": self.notes,
        }


def partition(
    data: ImageData,
    name: str = "iid",
    *,
    clients: int | None,
    seed: int,
    per_client: int = 2,
    allow_unused_classes: bool = False,
    alpha: float = 0.1,
    min_size: int = 10,
    sizes: str | Sequence[int] | None = None,
    holdout: float = 0.0,
    set_aside: float = 0.0,
) -> Partition:
    """Deal `data.train` to clients. No image goes to two, and any that goes to none is in the notes.

    - `iid`: at random, in parts that differ by at most one image.
    - `classes`: `per_client` classes each, in turn; a class is cut evenly among its clients.
    - `dirichlet`: shares from Dir(`alpha`), with at least `min_size` images each; or, given `sizes`
      ("equal" or one per client), exactly that many.
    - `natural`: one client for each site. `clients` may be None.

    `set_aside` first removes `labelled_subset(data.train.labels, set_aside, seed)`. `holdout` is the
    fraction of each client's images that it then keeps for validation.
    """
    check_choice("partition", name, _SETTINGS)
    check_unused(partition, locals(), "partition", name, _SETTINGS)
    check_count("seed", seed, least=0)
    check_fraction("partition.holdout", holdout)
    check_fraction("partition.set_aside", set_aside)
    if clients is not None or name != "natural":
        check_count("clients", clients)
    if name != "natural":
        refuse_doubtful_layout(data)

    labels = data.train.labels.numpy()
    if set_aside and not (labels >= 0).any():
        raise SetupError("partition.set_aside needs labels, and the training images have none. Set it to 0.")
    aside = labelled_subset(labels, set_aside, seed).numpy()
    pool = np.setdiff1d(np.arange(len(labels)), aside)
    if (clients or 1) > len(pool):
        raise SetupError(f"clients={clients} for {len(pool)} training images: use fewer, or more images.")
    classes = data.classes or [str(label) for label in range(labels.max() + 1)]
    classes = classes if (labels >= 0).any() else []

    generator = rng(seed, "partition")
    names = [str(client) for client in range(clients or 0)]
    notes: list[str] = []
    if name == "natural":
        names, parts = _by_site(data.sites, pool, clients)
    elif name == "iid":
        parts = np.array_split(generator.permutation(pool), len(names))
    else:
        if unlabelled := int((labels < 0).sum()):
            raise SetupError(
                f"partition={name} deals images by label, and {unlabelled} of the {len(labels)} training "
                "images have none. Use partition=iid, or partition=natural if they come from sites."
            )
        groups = [pool[group] for group in shuffled_groups(labels[pool], generator)]
        supply = {classes[labels[group[0]]]: len(group) for group in groups}
        if name == "classes":
            quotas, notes = _by_class(supply, len(names), per_client, allow_unused_classes)
        else:
            quotas, notes = _by_dirichlet(supply, len(names), alpha, min_size, sizes, generator)
        parts = _deal(groups, quotas)

    parts = [np.sort(part) for part in parts]
    held = None
    if holdout:
        parts, held = _hold_out(parts, names, labels, holdout, rng(seed, "client holdout"))
    counts = np.stack([np.bincount(labels[part] + 1, minlength=len(classes) + 1)[1:] for part in parts])
    return Partition(
        train=[data.train.subset(part) for part in parts],
        holdout=None if held is None else [data.train.subset(part) for part in held],
        names=names,
        classes=classes,
        counts=counts,
        assignment=parts,
        holdout_assignment=held,
        set_aside=aside,
        notes=notes,
    )


def _by_site(
    sites: list[str] | None, pool: np.ndarray, clients: int | None
) -> tuple[list[str], list[np.ndarray]]:
    if sites is None:
        raise SetupError(
            "partition=natural needs to know each image's site. Use data=folder with site folders "
            "(data.layout=site/class or data.layout=site), or data=manifest with a client column."
        )
    members: dict[str, list[int]] = {site: [] for site in sorted(set(sites))}
    if clients not in (None, len(members)):
        raise SetupError(
            f"clients={clients}, but partition=natural makes one client of each of the {len(members)} "
            f"sites. Leave clients out, or set clients={len(members)}."
        )
    for index in pool.tolist():
        members[sites[index]].append(index)
    if empty := [site for site, indices in members.items() if not indices]:
        raise SetupError(f"partition.set_aside takes every image of {listed(empty)}. Lower it.")
    return list(members), [np.array(indices) for indices in members.values()]


def _by_class(
    supply: dict[str, int], clients: int, per_client: int, allow_unused: bool
) -> tuple[np.ndarray, list[str]]:
    check_count("partition.per_client", per_client)
    check_flag("partition.allow_unused_classes", allow_unused)
    if per_client > len(supply):
        raise SetupError(
            f"partition.per_client={per_client} with {len(supply)} classes: use 1 to {len(supply)}."
        )
    turns = np.arange(clients * per_client)
    quotas = np.zeros((clients, len(supply)), dtype=np.int64)
    for column, (label, images) in enumerate(supply.items()):
        takers = turns[column :: len(supply)] // per_client
        if len(takers) > images:
            raise SetupError(
                f"Class {label} has {images} images for {len(takers)} clients. "
                "Lower clients or partition.per_client, or use partition=dirichlet."
            )
        quotas[takers, column] = _even(images, len(takers))
    if unused := list(supply)[len(turns) :]:
        fact = (
            f"{clients} clients of {per_client} classes leave {len(unused)} of {len(supply)} classes "
            f"({sum(supply[label] for label in unused)} images) unused: {listed(unused)}."
        )
        if not allow_unused:
            raise SetupError(
                f"{fact} Set partition.per_client={-(-len(supply) // clients)}, raise clients, "
                "or set partition.allow_unused_classes=true."
            )
        return quotas, [fact]
    if len(turns) % len(supply):
        return quotas, ["Some classes are shared among more clients than others, so client sizes differ."]
    return quotas, []


def _by_dirichlet(
    supply: dict[str, int],
    clients: int,
    alpha: float,
    min_size: int,
    sizes: str | Sequence[int] | None,
    generator: np.random.Generator,
) -> tuple[np.ndarray, list[str]]:
    check_positive("partition.alpha", alpha)
    check_count("partition.min_size", min_size)
    images = np.array(list(supply.values()))
    if sizes is None:
        return dirichlet.counts_by_class(images, clients, alpha, min_size, generator)
    if isinstance(sizes, str) and sizes == "equal":
        return dirichlet.counts_by_client(images, _even(images.sum(), clients), alpha, generator)
    if isinstance(sizes, str) or not isinstance(sizes, Sequence | np.ndarray):
        raise SetupError(f"partition.sizes={sizes!r}: use equal, or a list with a size for each client.")
    if len(sizes) != clients:
        raise SetupError(
            f"partition.sizes lists {len(sizes)} sizes for clients={clients}: give one for each."
        )
    for client, size in enumerate(sizes):
        check_count(f"partition.sizes[{client}]", size)
    wanted = np.array(list(sizes))
    if wanted.sum() > images.sum():
        raise SetupError(f"partition.sizes adds up to {wanted.sum()}, but there are {images.sum()} images.")
    return dirichlet.counts_by_client(images, wanted, alpha, generator)


def _even(total: int, parts: int) -> np.ndarray:
    return (total + np.arange(parts)[::-1]) // max(parts, 1)


def _deal(groups: list[np.ndarray], quotas: np.ndarray) -> list[np.ndarray]:
    """Give each client its quota (clients, classes) from the front of each class's indices."""
    owners = np.concatenate([np.repeat(np.arange(len(quotas)), column) for column in quotas.T])
    dealt = np.concatenate([group[:used] for group, used in zip(groups, quotas.sum(axis=0), strict=True)])
    return np.split(dealt[np.argsort(owners, kind="stable")], quotas.sum(axis=1).cumsum()[:-1])


def _hold_out(
    parts: list[np.ndarray],
    names: list[str],
    labels: np.ndarray,
    fraction: float,
    generator: np.random.Generator,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    if single := [name for name, part in zip(names, parts, strict=True) if len(part) < 2]:
        raise SetupError(
            f"partition.holdout needs two images on each client, and these have one: {listed(single)}. "
            "Use fewer clients, or set partition.holdout=0."
        )
    kept, held = [], []
    for part in parts:
        count = holdout_count(len(part), fraction)
        chosen = np.zeros(len(part), dtype=bool)
        chosen[spread_sample(labels[part], count, generator)] = True
        kept.append(part[~chosen])
        held.append(part[chosen])
    return kept, held
