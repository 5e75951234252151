"""Batches from any map-style data set: sliced from tensors where it allows, collated otherwise."""

import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from flight.core import seeding
from flight.core.contracts import Fingerprinted, GivesTensors, MovesToDevice, ServesBatches, offers
from flight.core.describe import content_hash
from flight.core.flavours import is_a
from flight.core.readers import gives_items, reader, reads_as, speaks_for
from flight.errors import SetupError

Fetch = Callable[[Tensor], Any]
TRANSFERS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_GATHERED = 64  # rows
_SAMPLED = 32  # items of an opaque data set that enter its fingerprint
_REREAD = 1024  # items that enter the fingerprint of a subclass or wrapper, beside the one that it inherits


def fetcher(data: Any) -> Fetch:
    """A function from a vector of indices to a batch. A data set may supply it as its `get_batch` method."""
    if type(data) is TensorDataset:
        return lambda rows: [tensor.index_select(0, rows.to(tensor.device)) for tensor in data.tensors]
    if reads_as(data, Subset):
        whole: Any = data.dataset
        inner, kept = fetcher(whole), torch.as_tensor(data.indices, dtype=torch.long) % len(whole)
        return lambda rows: inner(kept[rows.cpu()])
    method = reader(data)
    if method == "get_batch":
        return data.get_batch
    # Where items stand in for an inherited `get_batch`, they are put together as it would have.
    collate = getattr(data, "collate", default_collate) if offers(data, ServesBatches) else default_collate
    collate = _explained if collate is default_collate else collate
    if method == "__getitems__" and not (isinstance(data, Subset) and speaks_for(data, "__getitem__")):
        return lambda rows: collate(data.__getitems__(rows.tolist()))
    return lambda rows: collate([data[row] for row in rows.tolist()])


def _explained(items: Any) -> Any:
    try:
        return default_collate(items)
    except (RuntimeError, TypeError) as error:
        raise SetupError(
            f"A data set's items cannot be stacked into a batch ({str(error).splitlines()[0]}). Give "
            "LocalTraining(collate_fn=...), or a DataLoader that has a collate_fn."
        ) from error


def check_wrapped(name: str, data: Any) -> None:
    """Refuse a wrapper that reads single items of a data set whose batches are something else."""
    waiting, met = [(data, False)], set()
    while waiting:
        part, by_item = waiting.pop()
        if type(part) is TensorDataset or id(part) in met:
            continue
        met.add(id(part))
        if reader(part) != "get_batch":
            by_item = by_item or not reads_as(part, Subset)
            held = [v if isinstance(v, list | tuple) else [v] for v in getattr(part, "__dict__", {}).values()]
            lists = (values for values in held if values and isinstance(values[0], Dataset))
            waiting += [
                (inner, by_item) for values in lists for inner in values if isinstance(inner, Dataset)
            ]
        elif by_item and not speaks_for(part, "__getitem__") and _batches_differ(part):
            raise SetupError(
                f"{name} is a {type(data).__name__}, which reads single items of a {type(part).__name__} and so "
                f"passes by its get_batch. Give {type(part).__name__} a __getitem__ that does the same, or give "
                "the wrapper a get_batch."
            )


def _batches_differ(data: Any) -> bool:
    if not gives_items(type(data)) or not len(data):  # no item can have been read
        return False
    rows, collate = spaced(data, _SAMPLED), getattr(data, "collate", default_collate)
    with seeding.seeded(0):
        batch = data.get_batch(rows)
    with seeding.seeded(0):
        return content_hash([batch]) != content_hash([collate([data[row] for row in rows.tolist()])])


def draws_at_random(data: Any) -> bool:
    """Whether reading it takes numbers from a global generator."""

    def next_draws(read: bool) -> tuple[float, ...]:
        with seeding.seeded(0):
            if read:
                fetcher(data)(spaced(data, 2))
            return random.random(), np.random.random(), float(torch.rand(()))

    return len(data) > 0 and next_draws(read=True) != next_draws(read=False)


def spaced(data: Any, most: int) -> Tensor:
    """Up to `most` rows, evenly spread from the first to the last."""
    return torch.linspace(0, len(data) - 1, min(len(data), most), dtype=torch.float64).long()


def batches_of(data: Any, rows: Tensor, batch_size: int) -> Iterator[tuple[Any, int]]:
    """(batch, its size) over `rows`. Tiny batches of tensors are gathered several at a time, then sliced."""
    fetch = fetcher(data)
    declared = offers(data, GivesTensors) and speaks_for(data, "gives_tensors") and data.gives_tensors
    if 2 * batch_size > _GATHERED or not (type(data) is TensorDataset or declared):
        yield from ((fetch(part), part.shape[0]) for part in rows.split(batch_size))
        return
    for part in rows.split(_GATHERED // batch_size * batch_size):
        gathered = fetch(part)
        columns = [column.unsafe_split(batch_size) for column in gathered]  # each may be changed in place
        for batch in zip(*columns, strict=True):
            yield type(gathered)(batch), batch[0].shape[0]


def place(data: Any, device: torch.device) -> Any:
    """The data set on the device, if it knows how to get there."""
    if device.type == "cpu" or not (offers(data, MovesToDevice) and speaks_for(data, "to")):
        return data
    return data.to(device) if reader(data) == "get_batch" else data


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    early = device.type == "cuda"  # MPS may read the source of such a copy after it has been freed
    return apply_to_collection(batch, Tensor, lambda tensor: tensor.to(device, non_blocking=early))


def transferred(model: Any, batch: Any, device: torch.device) -> Any:
    """A batch after a LightningModule's three transfer hooks, in which it may well normalise its inputs."""
    if not is_a(model, "LightningModule"):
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
    inherited = inherited_fingerprint(data)
    if not outgrew_fingerprint(data):
        return inherited
    with seeding.seeded(0):
        served = [content_hash([fetcher(data)(rows)]) for rows in spaced(data, _REREAD).split(_SAMPLED)]
    return content_hash(inherited, len(data), *served)


def outgrew_fingerprint(data: Any) -> bool:
    """Whether its method `fingerprint` knows nothing of what it serves."""
    return bool(len(data)) and offers(data, Fingerprinted) and not speaks_for(data, "fingerprint")


def inherited_fingerprint(data: Any) -> str:
    """The fingerprint without what a subclass or wrapper changes, which is what version 0.1.0 stored."""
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
    with seeding.seeded(0):  # its transforms may be random
        return content_hash(len(data), getattr(data, "indices", None), fetcher(data)(spaced(data, _SAMPLED)))
