"""Whether tensor code is being run as it stands, or by the compiler or `vmap`, which allow less."""

import torch
from torch import Tensor


def is_stacked(tensor: Tensor) -> bool:
    """Whether this stands for one tensor of each client in a stack."""
    return not torch.compiler.is_compiling() and torch._C._functorch.is_batchedtensor(tensor)


def is_readable(tensor: Tensor) -> bool:
    """Whether its values may decide what happens next. On an accelerator that would stall the queue of kernels."""
    return tensor.is_cpu and not torch.compiler.is_compiling() and not is_stacked(tensor)


def clamped_(tensor: Tensor, low: float, high: float | None = None) -> Tensor:
    """`clamp_`, which `vmap` could only run client by client."""
    return tensor.clamp(low, high) if is_stacked(tensor) else tensor.clamp_(low, high)
