"""Batches from any map-style data set: sliced from tensors where it allows, collated otherwise."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch.core.hooks import DataHooks
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from flight.core import seeding
from flight.core.contracts import Fingerprinted, GivesTensors, MovesToDevice, ServesBatches, offers
from flight.core.describe import content_hash

Fetch = Callable[[Tensor], Any]
_GATHERED = 64  # rows
_SAMPLED = 32  # items of an opaque data set that enter its fingerprint


def fetcher(data: Any) -> Fetch:
    """A function from a vector of indices to a batch. A data set may supply it as its `get_batch` method."""
    if offers(data, ServesBatches):
        return data.get_batch
    if type(data) is TensorDataset:
        return lambda rows: [tensor.index_select(0, rows.to(tensor.device)) for tensor in data.tensors]
    if type(data) is Subset:
        whole: Any = data.dataset
        inner, kept = fetcher(whole), torch.as_tensor(data.indices, dtype=torch.long) % len(whole)
        return lambda rows: inner(kept[rows.cpu()])
    if callable(getattr(data, "__getitems__", None)) and not isinstance(data, Subset):
        return lambda rows: default_collate(data.__getitems__(rows.tolist()))
    return lambda rows: default_collate([data[row] for row in rows.tolist()])


def batches_of(data: Any, rows: Tensor, batch_size: int) -> Iterator[tuple[Any, int]]:
    """(batch, its size) over `rows`. Tiny batches of tensors are gathered several at a time, then sliced."""
    fetch = fetcher(data)
    if 2 * batch_size > _GATHERED or not (
        type(data) is TensorDataset or (offers(data, GivesTensors) and data.gives_tensors)
    ):
        yield from ((fetch(part), part.shape[0]) for part in rows.split(batch_size))
        return
    for part in rows.split(_GATHERED // batch_size * batch_size):
        gathered = fetch(part)
        columns = [column.unsafe_split(batch_size) for column in gathered]  # each may be changed in place
        for batch in zip(*columns, strict=True):
            yield type(gathered)(batch), batch[0].shape[0]


def place(data: Any, device: torch.device) -> Any:
    """The data set on the device, if it knows how to get there."""
    if device.type != "cpu" and offers(data, ServesBatches) and offers(data, MovesToDevice):
        return data.to(device)
    return data


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    return apply_to_collection(batch, Tensor, lambda tensor: tensor.to(device, non_blocking=True))


def transferred(model: Any, batch: Any, device: torch.device) -> Any:
    """A batch after a LightningModule's three transfer hooks, in which it may well normalise its inputs."""
    if not isinstance(model, DataHooks):
        return batch
    batch = model.transfer_batch_to_device(model.on_before_batch_transfer(batch, 0), device, 0)
    return model.on_after_batch_transfer(batch, 0)


def in_order(
    data: Any, batch_size: int, device: torch.device, start: int = 0, stop: int | None = None
) -> Iterator[tuple[Any, int]]:
    """(batch, its size) over the rows from `start` to `stop`, for evaluation."""
    fetch = fetcher(data)
    for rows in torch.arange(start, len(data) if stop is None else min(stop, len(data))).split(batch_size):
        yield to_device(fetch(rows), device), len(rows)


def inputs_and_labels(batch: Any) -> tuple[Any, Tensor | None]:
    """Read a batch as (inputs, labels, ...) or as bare inputs. Labels below zero mean unlabelled."""
    if isinstance(batch, Tensor | Mapping):
        return batch, None
    return batch[0], batch[1] if len(batch) > 1 and isinstance(batch[1], Tensor) else None


def fingerprint(data: Any) -> str:
    """A hash of a data set: of everything where it lies in tensors, else of its length and some items."""
    if offers(data, Fingerprinted):
        return str(data.fingerprint())
    if type(data) is TensorDataset:
        return content_hash(*data.tensors)
    source = data
    while type(source) is Subset:
        source = source.dataset
    if type(source) is TensorDataset:
        return content_hash(*(batch for batch, _ in in_order(data, 4096, seeding.CPU)))
    if not len(data):
        return content_hash()
    rows = torch.linspace(0, len(data) - 1, min(len(data), _SAMPLED), dtype=torch.float64).long()
    with seeding.seeded(0):  # its transforms may be random
        return content_hash(len(data), getattr(data, "indices", None), fetcher(data)(rows))
