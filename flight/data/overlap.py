"""Which examples two data sets have in common: the very same ones, or copies of them.

Subsets, concatenations, subclasses and wrappers, of equal length or with indices, are followed down to where the
inputs lie.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from flight.core import seeding
from flight.core.batches import fetcher
from flight.core.outline import content_hash
from flight.core.readers import gives_items, reader
from flight.data.images import ImageSet
from flight.data.pixels import BLOCK_BYTES, UNKNOWN, Pixels, key_of

MOST_READ = 2048  # examples, of sets that do not lie in tensors and may be slow to read
_JOINED = 256  # small pieces in one block
_INDICES = ("indices", "idxs", "indexes", "dataidxs")
_IN_MEMORY = tuple(f"torchvision.datasets.{name}" for name in ("cifar", "mnist", "stl10", "svhn", "usps"))


def content_keys(sets: Sequence[Any]) -> np.ndarray:
    """A hash of each example's input, set after set. It is UNKNOWN for those that were not read."""
    pieces = [piece for data in sets for piece in _pieces(data, np.arange(len(data)))]
    opaque = sum(len(rows) for source, rows in pieces if not isinstance(source, Pixels | Tensor))
    step, passed, found = max(1, -(-opaque // MOST_READ)), 0, [np.empty(0, np.uint64)]
    with seeding.seeded(0):  # their transforms may be random
        for source, rows in _joined(pieces):
            if isinstance(source, Pixels):
                found.append(source.keys(rows))
            elif isinstance(source, Tensor):
                blocks = torch.from_numpy(rows).split(max(1, BLOCK_BYTES // max(1, source[0].nbytes)))
                found += [_row_keys(source[block.to(source.device)]) for block in blocks]
            else:
                found.append(keys := np.full(len(rows), UNKNOWN, np.uint64))
                for position in range(-passed % step, len(rows), step):
                    keys[position] = _key(_input(source, int(rows[position])))
                passed += len(rows)
    return np.concatenate(found)


def _joined(pieces: list[tuple[Any, np.ndarray]]) -> Iterator[tuple[Any, np.ndarray]]:
    """With neighbouring small tensors of one form as one, since there may be a million of them."""

    def form(piece: tuple[Any, np.ndarray]) -> Any:
        source = piece[0]
        small = isinstance(source, Tensor) and source.nbytes <= BLOCK_BYTES // _JOINED
        return small and (source.shape[1:], source.dtype, source.device)

    for small, run in groupby(pieces, form):
        while block := list(islice(run, _JOINED)):
            if not small:
                yield from block
                continue
            sources, rows = zip(*block, strict=True)
            starts = np.cumsum([0, *(source.shape[0] for source in sources[:-1])])
            yield torch.cat(sources), np.concatenate(rows) + starts.repeat(list(map(len, rows)))


def copied(keys: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of the content keys are among the others."""
    return (keys != UNKNOWN) & np.isin(keys, others)


def places(*groups: Sequence[Any]) -> list[np.ndarray]:
    """For each group of sets, a number for each example, which is equal only for the very same example."""
    starts: dict[Any, int] = {}
    hashes: dict[int, str] = {}

    def start_of(key: Any) -> int:
        return starts.setdefault(key, -(len(starts) + 1) << 36)

    def located(source: Any, rows: np.ndarray) -> np.ndarray:
        if isinstance(source, Pixels):  # a source that was loaded twice is still one source
            start = starts.setdefault((source.digest(), source.tensor.shape), source.tensor.data_ptr())
            return start + rows * source.tensor.stride(0)
        if isinstance(source, Tensor) and source.stride(0):  # by address, which slices share
            return source.data_ptr() + rows * source.stride(0) * source.element_size()
        # A torchvision set is often opened twice, with a transform for training and one for scoring.
        home = getattr(getattr(source, reader(source), None), "__module__", None)
        if home == "torchvision.datasets.folder":
            files = (os.path.abspath(source.samples[row][0]) for row in rows)
            return np.array([start_of(("file", file)) for file in files], np.int64)
        if home in _IN_MEMORY:
            if id(source) not in hashes:
                hashes[id(source)] = content_hash(source.data)
            return start_of(hashes[id(source)]) + rows
        return start_of(id(source)) + rows

    pieces = ([piece for data in sets for piece in _pieces(data, np.arange(len(data)))] for sets in groups)
    return [
        np.concatenate([np.empty(0, np.int64), *(located(*piece) for piece in group)]) for group in pieces
    ]


def pixel_shapes(sets: Sequence[Any]) -> set[tuple[int, ...] | None]:
    """The shapes of the 8-bit images behind these sets, and None if there is anything else."""
    sources = (source for data in sets for source, _ in _pieces(data, np.arange(len(data))))
    return {tuple(source.tensor.shape[1:]) if isinstance(source, Pixels) else None for source in sources}


def _pieces(data: Any, rows: np.ndarray) -> Iterator[tuple[Any, np.ndarray]]:
    """Where these rows lie, in their order: among pixels, in a tensor, or in a set that cannot be looked into."""
    if not len(rows):
        return
    if isinstance(data, Tensor):
        yield data, rows
    elif isinstance(data, ImageSet) and len(data.rows) == len(data):
        yield data._pixels, data.rows.numpy()[rows] % len(data._pixels.tensor)
    elif isinstance(data, TensorDataset) and len(data.tensors[0]) == len(data):
        yield from _pieces(data.tensors[0], rows)
    elif isinstance(data, Subset) and len(data.indices) == len(data):
        whole: Any = data.dataset
        yield from _pieces(whole, torch.as_tensor(data.indices).long().cpu().numpy()[rows] % len(whole))
    elif isinstance(data, ConcatDataset) and data.cumulative_sizes[-1] == len(data):
        owners, starts = (
            np.searchsorted(data.cumulative_sizes, rows, side="right"),
            [0, *data.cumulative_sizes],
        )
        for run in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(owners)) + 1):
            yield from _pieces(data.datasets[owners[run[0]]], rows[run] - starts[owners[run[0]]])
    else:
        held: list[Any] = [
            part for part in getattr(data, "__dict__", {}).values() if isinstance(part, Dataset)
        ]
        if len(held) != 1 or held[0] is data or not hasattr(held[0], "__len__"):
            yield data, rows
        elif (indices := _indices(data, len(held[0]))) is not None:
            yield from _pieces(held[0], indices[rows])
        elif len(held[0]) == len(data):
            yield from _pieces(held[0], rows)
        else:
            yield data, rows


def _indices(wrapper: Any, length: int) -> np.ndarray | None:
    """The rows that a user's own kind of `Subset` takes from a set of this length."""
    for value in map(vars(wrapper).get, _INDICES):
        if isinstance(value, Tensor | np.ndarray):
            value = value.tolist()
        listed = isinstance(value, list | tuple | range) and len(value) == len(wrapper)
        if listed and all(isinstance(row, int | np.integer) and 0 <= row < length for row in value):
            return np.array(value, np.int64)
    return None


def _input(data: Any, row: int) -> Any:
    item = data[row] if gives_items(type(data)) else fetcher(data)(torch.tensor([row]))
    return item[0] if isinstance(item, list | tuple) and item else item


def _key(value: Any) -> int:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.from_numpy(value.copy())
    if isinstance(value, Tensor):
        return int(_row_keys(value.to_dense()[None])[0])
    if isinstance(value, Mapping | list | tuple):
        parts = [_key(part) for part in (value.values() if isinstance(value, Mapping) else value)]
        return UNKNOWN if UNKNOWN in parts else key_of(np.array(parts, np.uint64))
    plain = value is None or isinstance(value, str | bytes | int | float | np.generic)
    return key_of(repr(value).encode()) if plain else UNKNOWN


def _row_keys(block: Tensor) -> np.ndarray:
    """A row of floats that are 8-bit pixels over 255 has the key of those pixels."""
    flat = (
        block.detach()
        .cpu()
        .reshape(len(block), block[0].numel())
        .clone(memory_format=torch.contiguous_format)
    )
    rows = list(flat.view(torch.uint8).numpy())
    if flat.is_floating_point():
        pixels = (flat * 255).round().byte()
        for row in (pixels.to(flat.dtype) / 255 == flat).all(dim=1).nonzero().flatten().tolist():
            rows[row] = pixels[row].numpy()
    return np.array([key_of(row) for row in rows], np.uint64)
