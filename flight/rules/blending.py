"""The distance between two encoders, and a mixture of them."""

from collections.abc import Mapping

import torch
from torch import Tensor


def divergence(a: Mapping[str, Tensor], b: Mapping[str, Tensor], norm: str) -> float:
    """Over the tensors of `a`: "l2" is the norm of all differences, "conv_mean" the mean of each one's norm."""
    norms = torch.stack([_wide(value - b[name].to(value.device)).norm() for name, value in a.items()])
    return float(norms.norm() if norm == "l2" else norms.mean())


def blend(received: Mapping[str, Tensor], own: Mapping[str, Tensor], share: float) -> None:
    """Move `received`, in place, so that it holds `share` of `own`. Integer buffers become the client's own."""
    for name, value in received.items():
        if share == 1 or not value.is_floating_point():
            value.copy_(own[name])
        else:
            value.lerp_(own[name], share)


def _wide(tensor: Tensor) -> Tensor:
    return (tensor.cpu() if tensor.is_mps else tensor).double()
