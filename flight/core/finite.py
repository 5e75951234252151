"""Tests for NaN and infinity that are cheap, and that allow a mask which was infinite from the start."""

import math
from collections.abc import Mapping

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


def stayed_finite(after: Mapping[str, Tensor], before: Mapping[str, Tensor]) -> bool:
    """Whether every value is finite, apart from those that were not before either."""
    return all(
        is_finite(value)
        or (name in before and torch.equal(value.isfinite().cpu(), before[name].isfinite().cpu()))
        for name, value in after.items()
    )


def acceptable(update: Update, initial: Mapping[str, Tensor]) -> bool:
    """Whether an update may be aggregated and its state stored."""
    return update.finite_state and is_finite(update.delta) and stayed_finite(update.buffers, initial)
