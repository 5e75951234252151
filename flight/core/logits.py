"""Predictions from logits, unless the logits are no numbers. `argmax` alone would answer 0 for a row of NaN."""

from torch import Tensor


def decisive(logits: Tensor) -> bool:
    """Whether each row has a finite maximum and no NaN. Minus infinity may rule some classes out."""
    return bool(logits.amax(dim=-1).isfinite().all())
