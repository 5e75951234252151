"""Data that is scored as a whole, and site by site."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from flight.data import ImageSet


@dataclass(frozen=True)
class Sets:
    """The whole is its `parts`, one after another.

    Attributes:
        sites: Each site's own data, by name.
        rows: Where each site's examples lie in the whole: in which part, and in which of its rows.
    """

    parts: list[Any]
    sites: dict[str, Any] = field(default_factory=dict)
    rows: dict[str, tuple[int, Tensor | slice]] = field(default_factory=dict)

    @classmethod
    def pooled(cls, named: Mapping[str | None, Any]) -> "Sets":
        """The set under None belongs to no site. The order of the names makes no difference."""
        names = sorted((name for name in named if len(named[name])), key=lambda name: (name is None, name))
        parts = [named[name] for name in names]
        rows: list[tuple[int, Tensor | slice]] = [(index, slice(None)) for index in range(len(parts))]
        if parts and all(type(part) is ImageSet and part.shares_pixels(parts[0]) for part in parts):
            # In their source's order they are the very set that was split by site: its batches, its fingerprint.
            whole = ImageSet.joined(parts)
            order = torch.argsort(whole.rows, stable=True)
            rows = [(0, own) for own in order.argsort().split([len(part) for part in parts])]
            parts = [whole.subset(order)]
        places = {name: place for name, place in zip(names, rows, strict=True) if name is not None}
        return cls(parts, {name: named[name] for name in places}, places)

    def __len__(self) -> int:
        return sum(map(len, self.parts))
