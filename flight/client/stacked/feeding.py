"""A stack's batches: read for all clients at once where the data allow, and else client by client."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map
from torch.utils.data import TensorDataset

from flight.client.training import Training
from flight.core.batches import fetcher, place, transferred
from flight.core.current import CurrentVisit, during
from flight.core.loaders import lend_hooks
from flight.data import ImageSet
from flight.errors import SetupError


def can_join(datasets: Sequence[Any]) -> bool:
    """Whether `Joined` can serve any of these."""
    first = datasets[0]
    if all(type(data) is ImageSet for data in datasets):
        return all(data.shares_pixels(first) for data in datasets)
    if not all(type(data) is TensorDataset for data in datasets):
        return False
    return len({tuple((t.shape[1:], t.dtype, t.device) for t in data.tensors) for data in datasets}) == 1


class Apart:
    """Each client reads its own batches, which pass through its rules and the module's transfer hooks."""

    def epoch(self, training: Training, row: int) -> Iterator[Any]:
        visit, batches = training.visit, iter(training)
        while True:
            with during(CurrentVisit(visit.client, visit.round)):
                if (batch := next(batches, self)) is self:
                    return
                lend_hooks(visit.data, training.model)
                batch = transferred(training.model, batch, visit.device)
            yield batch

    def form(self, batch: Any) -> Hashable:
        """Only batches of one form can be stacked."""
        leaves, structure = tree_flatten(batch)
        if odd := [type(leaf).__name__ for leaf in leaves if not isinstance(leaf, Tensor)]:
            raise SetupError(f"The batches hold a {odd[0]}, and local.stack takes only tensors.")
        return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)

    def stacked(self, batches: Sequence[Any]) -> Any:
        return tree_map(lambda *tensors: torch.stack(tensors), *batches)


class Joined:
    """The clients' data as one set. Until it is stacked, a batch is only its rows in that set."""

    def __init__(self, datasets: Sequence[Any], device: torch.device) -> None:
        if type(datasets[0]) is ImageSet:
            whole: Any = place(ImageSet.joined(datasets), device)
        else:
            columns = zip(*(data.tensors for data in datasets), strict=True)
            whole = TensorDataset(*(torch.cat(column).to(device) for column in columns))
        self._fetch, self._device = fetcher(whole), device
        self._starts = np.cumsum([0, *map(len, datasets)])

    def epoch(self, training: Training, row: int) -> Iterator[Any]:
        order, size = training.order() + self._starts[row], training.local.batch_size
        for start in range(0, len(order), size):
            rows = order[start : start + size]
            training.visit.recorder.batch_size = len(rows)
            training.examples += len(rows)
            yield rows

    def form(self, batch: np.ndarray) -> Hashable:
        return len(batch)

    def stacked(self, batches: Sequence[np.ndarray]) -> Any:
        columns = self._fetch(torch.from_numpy(np.concatenate(batches)))
        return type(columns)(column.to(self._device).unflatten(0, (len(batches), -1)) for column in columns)
