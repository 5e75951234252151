"""A weighted mean of updates in constant memory."""

from collections.abc import Iterable

import torch
from torch import Tensor

from flight.core import Round, Update


class RunningMean:
    """Accumulates updates in place, in the order given.

    Floating-point buffers are averaged in float64, so that one on which all clients agree comes out
    unchanged. Integer buffers take the maximum. Every buffer keeps its type.
    """

    def __init__(self) -> None:
        self.total = 0.0
        self.count = 0
        self.sum = torch.empty(0)  # of weight times delta
        self._buffers: dict[str, Tensor] = {}
        self._types: dict[str, torch.dtype] = {}

    @classmethod
    def of(cls, updates: Iterable[Update]) -> "RunningMean":
        """The mean under the sampler's weights."""
        mean = cls()
        for update in updates:
            mean.add(update, update.weight)
        return mean

    def add(self, update: Update, weight: float) -> None:
        if self.count == 0:
            self.sum = torch.zeros_like(update.delta)
            for name, value in update.buffers.items():
                self._types[name] = value.dtype
                wide = torch.float32 if value.device.type == "mps" else torch.float64
                self._buffers[name] = (
                    torch.zeros_like(value, dtype=wide) if value.is_floating_point() else value
                )
        self.sum.add_(update.delta, alpha=weight)
        for name, value in update.buffers.items():
            if value.is_floating_point():
                self._buffers[name].add_(value, alpha=weight)
            else:
                self._buffers[name] = torch.maximum(self._buffers[name], value)
        self.total += weight
        self.count += 1

    def delta(self, total: float = 1.0) -> Tensor:
        """The mean delta, with the weights rescaled to sum to `total`. It is zero if they all are."""
        return self.sum * (total / self.total) if self.total else torch.zeros_like(self.sum)

    def step_of(self, round: Round) -> Tensor | None:
        """FedAvg's delta after the callbacks' `transform_mean`, or None if the round is to change nothing."""
        return round.transform_mean(self.delta(total=sum(round.cohort.values())) if self.total else None)

    def buffers(self) -> dict[str, Tensor] | None:
        """The mean buffers. If the updates weigh nothing it is None, for which `Weights.step` keeps its own."""
        if self.count and not self.total:
            return None
        return {
            name: (value / self.total).to(self._types[name]) if value.is_floating_point() else value.clone()
            for name, value in self._buffers.items()
        }
