"""Tests for NaN and infinity that are cheap, and that allow a mask which was infinite from the start."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from flight.core.messages import Update


def is_finite(tensor: Tensor) -> bool:
    # A sum is several times faster than `isfinite`, and only an overflow makes it err, on the safe side.
    return (
        not tensor.is_floating_point()
        or math.isfinite(tensor.detach().sum().item())
        or bool(tensor.isfinite().all())
    )


def all_finite(tensors: Iterable[Tensor]) -> bool:
    """It waits for a GPU once, and not for each tensor."""
    floats = [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
    sums = [tensor.sum(dtype=torch.float32) for tensor in floats if tensor.is_cuda]
    sound = bool(sums) and bool(torch.stack(sums).isfinite().all())
    return all((sound and tensor.is_cuda) or is_finite(tensor) for tensor in floats)


def stayed_finite(after: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> bool:
    """Whether every value is finite, apart from those that were not before either."""
    return all_finite(after.values()) or all(
        is_finite(value)
        or (name in before and torch.equal(value.isfinite().cpu(), before[name].isfinite().cpu()))
        for name, value in after.items()
    )


def acceptable(update: Update, initial: Mapping[str, Tensor]) -> bool:
    """Whether an update may be aggregated and its state stored."""
    if update.norm is not None:
        return True
    return update.finite_state and is_finite(update.delta) and stayed_finite(update.buffers, initial)
