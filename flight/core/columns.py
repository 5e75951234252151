"""Work on many long vectors a few columns at a time, without ever stacking them whole."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

Rows = Tensor | Sequence[Tensor]  # (clients, parameters), or one vector for each client

_CPU_VALUES = 2**18  # a block stays in the cache
_DEVICE_VALUES = 2**24  # a block is worth a kernel launch
_LEAST_WIDTH = 4096


def column_blocks(rows: Rows) -> Iterator[Tensor]:
    """New (clients, width) blocks from left to right, on a device that has float64."""
    vectors = [row.detach() for row in rows]
    first = vectors[0]
    width = max(_LEAST_WIDTH, (_DEVICE_VALUES if first.is_cuda else _CPU_VALUES) // len(vectors))
    for start in range(0, max(len(first), 1), width):
        block = torch.stack([vector[start : start + width] for vector in vectors])
        yield block.cpu() if block.device.type == "mps" else block


def reduce_columns(rows: Rows, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a map from (clients, width) to (width,) to every block. The result has the rows' type."""
    result = torch.empty_like(rows[0], memory_format=torch.contiguous_format)
    start = 0
    for block in column_blocks(rows):
        result[start : start + block.shape[1]] = reduce(block).to(result.dtype)
        start += block.shape[1]
    return result


def mean_of(rows: Rows) -> Tensor:
    """The plain mean, summed in float64."""
    return reduce_columns(rows, lambda block: block.double().mean(dim=0))
