"""Images that belong together, such as one patient's, and are therefore drawn together."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np


class Units:
    """What a draw chooses among: the groups, and each image that is in none.

    Attributes:
        heads: For each unit, the image that stands for it. That is one of its rarest class, so that a
            stratified draw reaches rare classes. Without groups, it is every image in order.
    """

    def __init__(self, labels: np.ndarray, groups: Sequence[Hashable] | np.ndarray | None) -> None:
        self.heads = self._owners = np.arange(len(labels))
        if groups is not None:
            self._owners = numbered(groups)
            _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
            order = np.lexsort((classes, sizes[classes], labels < 0, self._owners))
            self.heads = order[np.unique(self._owners[order], return_index=True)[1]]

    def __len__(self) -> int:
        return len(self.heads)

    def members(self, units: np.ndarray) -> np.ndarray:
        """Ascending indices of all the images of these units."""
        if len(self) == len(self._owners):
            return np.sort(units)
        return np.flatnonzero(np.isin(self._owners, units))


def numbered(groups: Sequence[Hashable] | np.ndarray) -> np.ndarray:
    """A number for each image's group, in order of appearance. An image in no group has its own."""
    numbers: dict[Hashable, int] = {}
    keys = (object() if group is None else group for group in groups)
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)


def at(values: Sequence[Hashable] | None, indices: np.ndarray) -> list[Any] | None:
    """The sites or groups of some images, where there are any."""
    return None if values is None else [values[index] for index in indices.tolist()]


def in_both(one: Sequence[Hashable] | None, other: Sequence[Hashable] | None) -> list[str]:
    """The names of the groups that have images on both sides."""
    return sorted(map(str, (set(one or ()) & set(other or ())) - {None}))
