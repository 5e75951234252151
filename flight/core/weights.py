"""Shared weights as one flat vector of trained parameters, plus buffers by name."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, reduce

import torch
from torch import Tensor, nn

from flight.errors import SetupError

Shapes = tuple[tuple[str, tuple[int, ...]], ...]


@dataclass(frozen=True, eq=False)
class Layout:
    """Where each trained parameter lies in a flat vector. `layout` makes them, so they compare by identity."""

    shapes: Shapes
    buffers: tuple[str, ...]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.shapes)

    @cached_property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for _, shape in self.shapes]

    def views(self, flat: Tensor) -> list[Tensor]:
        """The parts of a flat vector in their parameters' shapes, without copying."""
        parts = flat.split_with_sizes(self.sizes)
        return [p if len(s) == 1 else p.view(s) for p, (_, s) in zip(parts, self.shapes, strict=True)]


@lru_cache(maxsize=256)
def layout(shapes: Shapes, buffers: tuple[str, ...]) -> Layout:
    return Layout(shapes, buffers)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer. A tied tensor appears once."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


@dataclass(frozen=True, eq=False)
class Weights(Mapping[str, Tensor]):
    """The tensors that the server shares with clients, as a read-only mapping from their names to their values.

    An aggregator makes the next weights from the present ones with `step`. The field `layout` is for flight's own
    use.

    Attributes:
        flat: All parameters that are trained by gradient, joined into one vector. Deltas, distances and the server's
            corrections are vectors of the same layout.
        buffers: The other tensors by name: running statistics, counters and frozen parameters.
    """

    layout: Layout
    flat: Tensor
    buffers: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(cls, model: nn.Module, names: Collection[str] | None = None) -> "Weights":
        """Copy a module's parameters and buffers into new weights, in the module's own order.

        Args:
            model: The module to copy from.
            names: The names of the tensors to take. By default all are taken.
        """
        chosen = {name: t for name, t in named_tensors(model).items() if names is None or name in names}
        return cls._pack(
            {name: t for name, t in chosen.items() if t.requires_grad},
            {name: t for name, t in chosen.items() if not t.requires_grad},
        )

    @classmethod
    def _pack(cls, trained: dict[str, Tensor], buffers: dict[str, Tensor]) -> "Weights":
        dtype = reduce(torch.promote_types, (t.dtype for t in trained.values()), torch.float32)
        parts = [t.detach().reshape(-1).to(dtype) for t in trained.values()]
        return cls(
            layout(tuple((name, tuple(t.shape)) for name, t in trained.items()), tuple(buffers)),
            torch.cat(parts) if parts else torch.empty(0),
            {name: t.detach().clone(memory_format=torch.contiguous_format) for name, t in buffers.items()},
        )

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        """The trained parameters by name and in their own shapes. They are views of `flat`."""
        return self.unflatten(self.flat)

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        """Split a flat vector into one view for each parameter, by name and in that parameter's shape.

        Args:
            vector: Any vector that is laid out like `flat`, such as an update's delta.
        """
        return dict(zip(self.layout.names, self.layout.views(vector), strict=True))

    def step(self, delta: Tensor, buffers: Mapping[str, Tensor] | None = None) -> "Weights":
        """Return new weights that are these plus a delta. These weights stay as they are.

        Args:
            delta: The vector to add to `flat`.
            buffers: A new value for every buffer, such as `RunningMean.buffers()` gives. By default the buffers keep
                their values, so BatchNorm's statistics would never change.
        """
        if delta.shape != self.flat.shape:
            raise SetupError(f"A delta of shape {tuple(delta.shape)} does not fit {len(self.flat)} weights.")
        if buffers is not None and buffers.keys() != self.buffers.keys():
            odd = sorted(buffers.keys() ^ self.buffers.keys())
            raise SetupError(f"Give a value for each shared buffer and for no other: check {odd[:5]}.")
        kept = self.buffers if buffers is None else {name: buffers[name] for name in self.buffers}
        return Weights(self.layout, self.flat + delta.to(self.flat), kept)

    def subtract_from(self, trained: list[Tensor]) -> Tensor:
        """Return the flat delta from these weights to trained parameters. This is for flight's own use.

        Args:
            trained: The parameters, in the order of `parameters`.
        """
        delta = torch.empty_like(self.flat)
        with torch.no_grad():
            for new, old, out in zip(
                trained, self.parameters.values(), self.layout.views(delta), strict=True
            ):
                torch.sub(new, old, out=out)
        return delta

    def select(self, names: Collection[str]) -> "Weights":
        """Return a copy that holds only some of the tensors.

        Args:
            names: The names of the tensors to keep.
        """
        return self._pack(
            {name: t for name, t in self.parameters.items() if name in names},
            {name: t for name, t in self.buffers.items() if name in names},
        ).to(self.flat.device)

    def to(self, device: torch.device | str) -> "Weights":
        """Return these weights on a device. They are copied only if they are elsewhere.

        Args:
            device: The device, such as "cpu".
        """
        flat = self.flat.to(device)
        if flat is self.flat and all(t.device == flat.device for t in self.buffers.values()):
            return self
        return Weights(self.layout, flat, {name: t.to(device) for name, t in self.buffers.items()})

    def check_fit(self, tensors: Mapping[str, Tensor], owner: str) -> None:
        """Refuse a module that could take these weights only in part. This is for flight's own use.

        Args:
            tensors: The module's tensors by name.
            owner: What the message calls the module.
        """
        for name, value in self.items():
            if name not in tensors or tensors[name].shape != value.shape:
                found = f"has shape {tuple(tensors[name].shape)}" if name in tensors else "is missing"
                raise SetupError(
                    f"The shared tensor {name} has shape {tuple(value.shape)}, but in {owner} it {found}. "
                    "Give all clients the same shared layers, or list this one in `private_modules`."
                )

    def mark(self) -> Tensor:
        """A checksum of `flat`, which stays on the device so that nothing waits. This is for flight's own use."""
        return self.flat.contiguous().view(torch.int32).sum()

    @property
    def nbytes(self) -> int:
        """The size of all the tensors in bytes, which is what sending them costs."""
        return self.flat.nbytes + sum(t.nbytes for t in self.buffers.values())

    def __getitem__(self, name: str) -> Tensor:
        return self.buffers[name] if name in self.buffers else self.parameters[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.layout.names + self.layout.buffers)

    def __len__(self) -> int:
        return len(self.layout.names) + len(self.buffers)

    __eq__ = object.__eq__
    __hash__ = object.__hash__
