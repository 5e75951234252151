"""Two operations that a stack runs in its own way, because `vmap` would run them wrongly or slowly."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from flight.core.tracing import is_stacked

LARGE = 2**15  # a client's weights in a dense layer, from which its gradient is worth keeping memory for
Memory = Callable[[Tensor], Tensor | None]  # where a stacked parameter's gradient may be put, if it is one


class StackedLayers(TorchFunctionMode):
    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._memory = memory

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.embedding and kwargs.get("padding_idx") is not None:
            return _padded_embedding(*args, **kwargs)
        if function is F.linear and len(args) == 3 and (memory := self._memory_for(*args[:2])) is not None:
            product = _Dense.apply(args[0], args[1], lambda: memory)
            return product if args[2] is None else product + args[2]
        return function(*args, **kwargs)

    def _memory_for(self, inputs: Tensor, weight: Tensor) -> Tensor | None:
        plain = weight.is_cpu and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        fits = (
            plain
            and weight.ndim == 2
            and weight.numel() >= LARGE
            and is_stacked(inputs)
            and is_stacked(weight)
        )
        return self._memory(get_unwrapped(weight)) if fits else None


def _padded_embedding(indices: Tensor, table: Tensor, *, padding_idx: int, **options: Any) -> Tensor:
    """`vmap` joins the clients' tables, and would keep only the first one's padding row from training."""
    rows = F.embedding(indices, table, **options)
    return torch.where((indices == padding_idx % len(table))[..., None], rows.detach(), rows)


class _Dense(torch.autograd.Function):
    """A dense layer whose weight's gradient goes to the same memory in every step.

    On a CPU, megabytes of fresh memory cost more than the product that fills them.
    """

    @staticmethod
    def vmap(_: Any, dimensions: Any, inputs: Tensor, weight: Tensor, memory: Any) -> tuple[Tensor, int]:
        inputs = inputs.movedim(dimensions[0], 0)
        product = _Dense.apply(inputs.reshape(len(inputs), -1, inputs.shape[-1]), weight, memory)
        return product.reshape(*inputs.shape[:-1], -1).clone(), 0

    @staticmethod
    def forward(inputs: Tensor, weight: Tensor, memory: Any) -> Tensor:
        return inputs @ weight.mT

    @staticmethod
    def setup_context(context: Any, given: Any, output: Tensor) -> None:
        context.save_for_backward(*given[:2])
        context.memory = given[2]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        inputs, weight = context.saved_tensors
        if weight.grad is None:
            weight.grad = torch.bmm(gradient.mT, inputs, out=context.memory())
        else:
            weight.grad.baddbmm_(gradient.mT, inputs)
        return gradient @ weight if context.needs_input_grad[0] else None, None, None
