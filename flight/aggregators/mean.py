"""A weighted mean of updates in constant memory."""

from collections.abc import Iterable

import torch
from torch import Tensor

from flight.core import Round, Update


class RunningMean:
    """A weighted mean of updates that needs the memory of only one, for use in an aggregator of your own.

    ```python
    mean = RunningMean.of(updates)
    return round.weights.step(mean.delta(), mean.buffers()) if mean.total else None
    ```

    Floating-point buffers are averaged in float64, so that one on which all clients agree comes out unchanged.
    Integer buffers take the maximum. Every buffer keeps its type.

    Attributes:
        total: The sum of the weights so far.
        count: The number of updates so far.
        sum: The sum of each delta times its weight.
    """

    def __init__(self) -> None:
        self.total = 0.0
        self.count = 0
        self.sum = torch.empty(0)  # of weight times delta
        self._buffers: dict[str, Tensor] = {}
        self._types: dict[str, torch.dtype] = {}

    @classmethod
    def of(cls, updates: Iterable[Update]) -> "RunningMean":
        """Return the mean of updates under the weights that the sampler gave them.

        Args:
            updates: The updates, which are read once and not kept.
        """
        mean = cls()
        for update in updates:
            mean.add(update, update.weight)
        return mean

    def add(self, update: Update, weight: float) -> None:
        """Add one update to the mean.

        Args:
            update: The update, of which the delta and the buffers are used.
            weight: How much it counts, in any unit that is the same for all updates.
        """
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
        """Return the mean delta. It is zero if all weights are.

        Args:
            total: What the weights are rescaled to sum to. With 1 the result is the weighted mean.
        """
        return self.sum * (total / self.total) if self.total else torch.zeros_like(self.sum)

    def step_of(self, round: Round) -> Tensor | None:
        """Return FedAvg's delta as the callbacks' `transform_mean` leave it, or None if the round is to change nothing.

        An aggregator that steps with it may set `forms_mean = True`.

        Args:
            round: The round in progress. The weights are rescaled to the sum of those in its `cohort`.
        """
        return round.transform_mean(self.delta(total=sum(round.cohort.values())) if self.total else None)

    def buffers(self) -> dict[str, Tensor] | None:
        """Return the mean buffers by name, or None if the updates weigh nothing. `Weights.step` takes either."""
        if self.count and not self.total:
            return None
        return {
            name: (value / self.total).to(self._types[name]) if value.is_floating_point() else value.clone()
            for name, value in self._buffers.items()
        }
