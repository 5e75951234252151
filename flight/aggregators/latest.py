"""The mean of every client's latest model, kept up to date without reading them all."""

import torch
from torch import Tensor

from flight.core import Run, Weights

_PART = "latest_model"


class LatestModels:
    """A client that has never trained counts with the initial model. The models lie in the client store."""

    def __init__(self, run: Run) -> None:
        self._store = run.store
        self._clients = run.plan.clients
        self._initial = run.plan.initial.to(run.device)
        wide = torch.float32 if run.device.type == "mps" else torch.float64
        #: For each tensor of `_averaged`, the sum over clients of its latest value minus its initial one.
        self.sums = [torch.zeros_like(value, dtype=wide) for value in _averaged(self._initial)]

    def replace(self, client: int, model: Weights) -> None:
        stored = self._store.get(client, _PART)
        previous = self._initial if stored is None else stored.to(model.flat.device)
        for total, new, old in zip(self.sums, _averaged(model), _averaged(previous), strict=True):
            total += (new.to(total) - old).masked_fill_(new == old, 0)  # a mask may hold infinities
        self._store.put(client, _PART, model)

    def mean(self, counters: Weights) -> Weights:
        """The mean model. Its integer buffers are those of `counters`."""
        flat, *means = (
            (start + total / self._clients).to(start.dtype)
            for start, total in zip(_averaged(self._initial), self.sums, strict=True)
        )
        averaged = dict(zip(_float_buffers(self._initial), means, strict=True))
        return Weights(counters.layout, flat, {**counters.buffers, **averaged})


def _float_buffers(weights: Weights) -> dict[str, Tensor]:
    return {name: value for name, value in weights.buffers.items() if value.is_floating_point()}


def _averaged(weights: Weights) -> list[Tensor]:
    return [weights.flat, *_float_buffers(weights).values()]
