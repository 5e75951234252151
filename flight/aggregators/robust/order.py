"""Order statistics of each coordinate. Every public function maps (clients, parameters) to (parameters,)."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from flight.core.columns import Rows, reduce_columns

_NETWORK_ROWS = 32  # up to here, a sorting network over whole rows beats sorting each column


def median(rows: Rows) -> Tensor:
    """The median: for an even count the midpoint of the middle values, or the lower one of integers."""
    if not rows[0].is_floating_point():
        # `Tensor.median` has no deterministic kernel on CUDA.
        return reduce_columns(rows, lambda block: block.long().sort(dim=0).values[(len(block) - 1) // 2])
    return reduce_columns(rows, lambda block: _middle(_sorted(block)))


def trimmed_mean(rows: Rows, trim: int) -> Tensor:
    """The mean without the `trim` lowest and the `trim` highest values."""
    return reduce_columns(rows, lambda block: _sorted(block)[trim : len(block) - trim].double().mean(dim=0))


def mean_around_median(rows: Rows, count: int) -> Tensor:
    """The mean of the `count` values nearest the median. Of two that are as near, the earlier row wins."""

    def reduce(block: Tensor) -> Tensor:
        ordered = _sorted(block).double()
        centre, spare = _middle(ordered), len(block) - count
        # The nearest values are a window of the sorted ones. It moves up by one for each value at its lower
        # end that lies farther from the median than the value that would come in.
        leaving, entering = ordered[:spare], ordered[count:]
        gain = (centre - leaving).sub_(entering - centre)
        start = gain.sign().clamp_(min=0).sum(dim=0).long()
        mean = ordered.gather(0, start + torch.arange(count, device=block.device)[:, None]).mean(dim=0)
        if spare:
            # A tie across the median can only be where the window stopped. Settle it on the unsorted rows.
            stop = start.clamp(max=spare - 1)[None]
            tied = ((gain.gather(0, stop) == 0) & (leaving.gather(0, stop) != centre))[0].nonzero()[:, 0]
            values = block[:, tied].double()
            nearest = (values - centre[tied]).abs().argsort(dim=0, stable=True)[:count]
            mean[tied] = values.gather(0, nearest).mean(dim=0)
        return mean

    return reduce_columns(rows, reduce)


def _sorted(block: Tensor) -> Tensor:
    block = block.to(torch.promote_types(block.dtype, torch.float32))
    if not block.is_cpu:
        return block.sort(dim=0).values
    if len(block) > _NETWORK_ROWS:  # NumPy's vectorised sort is several times faster than torch's
        return torch.from_numpy(np.sort(block.numpy(), axis=0))
    ordered = block.clone()
    rows = ordered.numpy()
    lower = np.empty_like(rows[0])
    for low, high in _network(len(rows)):  # this pair of functions sends a NaN to the top, as a sort does
        np.fmin(rows[low], rows[high], out=lower)
        np.maximum(rows[low], rows[high], out=rows[high])
        rows[low] = lower
    return ordered


@cache
def _network(count: int) -> list[tuple[int, int]]:
    """The comparisons of Batcher's merge exchange, which sort any `count` values."""
    steps = [2**power for power in reversed(range((count - 1).bit_length()))]
    pairs: list[tuple[int, int]] = []
    for step in steps:
        for gap, bit in [(step, 0), *((wider - step, step) for wider in steps if wider > step)]:
            pairs.extend((low, low + gap) for low in range(count - gap) if low & step == bit)
    return pairs


def _middle(ordered: Tensor) -> Tensor:
    half, odd = divmod(len(ordered), 2)
    return ordered[half] if odd else ordered[half - 1].double() / 2 + ordered[half].double() / 2
