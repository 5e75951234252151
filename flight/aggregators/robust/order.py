"""Order statistics of each coordinate. Every public function maps (clients, parameters) to (parameters,)."""

import numpy as np
import torch
from torch import Tensor

from flight.core.columns import Rows, reduce_columns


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
    if block.is_cpu:  # NumPy's vectorised sort is several times faster than torch's
        return torch.from_numpy(np.sort(block.numpy(), axis=0))
    return block.sort(dim=0).values


def _middle(ordered: Tensor) -> Tensor:
    half, odd = divmod(len(ordered), 2)
    return ordered[half] if odd else ordered[half - 1].double() / 2 + ordered[half].double() / 2
