"""Seeded subsets that keep the shares of the classes."""

from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from flight.core.seeding import rng
from flight.data.images import Integers
from flight.data.partitions.groups import Units
from flight.errors import SetupError, check_count, check_range


def labelled_subset(
    labels: Integers, fraction: float, seed: int, groups: Sequence[Hashable] | None = None
) -> Tensor:
    """Choose the same fraction of each class, and return the chosen images' indices in ascending order.

    With one seed, a smaller fraction lies inside a larger one.

    Args:
        labels: Each image's label. Those of -1 are unlabelled, and are never chosen.
        fraction: The share of each class to choose. It is rounded, and unless it is 0, each class keeps an image.
        seed: The seed of the choice.
        groups: Each image's group, such as its patient. That fraction of the groups is then chosen, each with all its
            labelled images.
    """
    check_range("fraction", fraction, 0, 1)
    check_count("seed", seed, least=0)
    values = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    if fraction == 0:
        return torch.empty(0, dtype=torch.int64)
    if not (values >= 0).any():
        raise SetupError("A labelled subset needs labels, and these images have none.")
    if groups is not None and len(groups) != len(values):
        raise SetupError(f"{len(groups)} groups for {len(values)} labels: give one for each.")
    units = Units(values, groups)
    strata = values[units.heads]
    classes = shuffled_classes(strata, rng(seed, "labelled subset"))
    chosen = [each[: max(1, round(fraction * len(each)))] for each in classes if strata[each[0]] >= 0]
    members = units.members(np.concatenate(chosen))
    return torch.from_numpy(members[values[members] >= 0])


def shuffled_classes(labels: np.ndarray, generator: np.random.Generator) -> list[np.ndarray]:
    """For each label that occurs, from the lowest, its indices in random order."""
    order = generator.permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def spread_sample(strata: np.ndarray, count: int, generator: np.random.Generator) -> np.ndarray:
    """`count` indices, of which each stratum gets its exact share, rounded up or down at random."""
    total = len(strata)
    order = np.lexsort((generator.random(total), strata))
    return order[(np.arange(count) * total + generator.integers(total)) // max(count, 1)]


def limited(labels: np.ndarray, sites: np.ndarray, limit: int, generator: np.random.Generator) -> np.ndarray:
    """Ascending indices of `limit` images. A rare class keeps one image if the limit allows."""
    sizes = np.unique(labels, return_counts=True)[1]
    quotas, remainders = np.divmod(sizes * limit, len(labels))
    quotas[np.lexsort((generator.random(len(sizes)), -remainders))[: limit - quotas.sum()]] += 1
    if limit >= len(sizes):
        for rare in np.flatnonzero(quotas == 0):
            quotas[quotas.argmax()] -= 1
            quotas[rare] = 1
    return _take(labels, sites, quotas, generator)


def held_out(
    labels: np.ndarray, sites: np.ndarray, fraction: float, generator: np.random.Generator
) -> np.ndarray:
    """Ascending indices of `fraction` of each class. A class of two or more ends up on both sides."""
    values, sizes = np.unique(labels, return_counts=True)
    quotas = np.minimum(np.maximum(np.rint(fraction * sizes).astype(np.int64), 1), sizes - 1)
    return _take(labels, sites, np.where(values >= 0, quotas, 0), generator)


def _take(
    labels: np.ndarray, sites: np.ndarray, quotas: np.ndarray, generator: np.random.Generator
) -> np.ndarray:
    chosen = [
        each[spread_sample(sites[each], quota, generator)]
        for each, quota in zip(shuffled_classes(labels, generator), quotas, strict=True)
    ]
    return np.sort(np.concatenate(chosen))


def holdout_count(size: int, fraction: float) -> int:
    """That share of a client's examples, rounded so that at least one is held out and one is kept."""
    return min(max(round(fraction * size), 1), size - 1)
