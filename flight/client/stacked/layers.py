"""Two operations that a stack runs in its own way, because `vmap` would run them wrongly or slowly."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import get_unwrapped
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from flight.core.tracing import is_stacked

LARGE = 2**15  # a client's weights in a dense layer, from which its gradient is worth putting off


class Factors(NamedTuple):
    """A dense layer's gradient, not yet multiplied out: `outputs.mT @ inputs`."""

    weight: Tensor
    outputs: Tensor
    inputs: Tensor


class StackedLayers(TorchFunctionMode):
    """The backward pass leaves the gradients of large dense layers among `parameters` in `factors`.

    On a CPU, writing such a gradient to fresh memory costs more than computing it.
    """

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self._trained = {
            id(parameter) for parameter in parameters if parameter.requires_grad and parameter.is_cpu
        }
        self.factors: list[Factors] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.embedding and kwargs.get("padding_idx") is not None:
            return _padded_embedding(*args, **kwargs)
        if function is F.linear and len(args) == 3 and self._is_put_off(*args[:2]):
            product = _Dense.apply(args[0], args[1], self.factors.append)
            return product if args[2] is None else product + args[2]
        return function(*args, **kwargs)

    def _is_put_off(self, inputs: Tensor, weight: Tensor) -> bool:
        plain = torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
        large = weight.ndim == 2 and weight.numel() >= LARGE and is_stacked(inputs) and is_stacked(weight)
        return plain and large and id(get_unwrapped(weight)) in self._trained


def _padded_embedding(indices: Tensor, table: Tensor, *, padding_idx: int, **options: Any) -> Tensor:
    """`vmap` joins the clients' tables, and would keep only the first one's padding row from training."""
    rows = F.embedding(indices, table, **options)
    return torch.where((indices == padding_idx % len(table))[..., None], rows.detach(), rows)


class _Dense(torch.autograd.Function):
    """A dense layer without bias, which gives the factors of its weight's gradient to `keep`."""

    @staticmethod
    def vmap(_: Any, dimensions: Any, inputs: Tensor, weight: Tensor, keep: Any) -> tuple[Tensor, int]:
        inputs = inputs.movedim(dimensions[0], 0)
        product = _Dense.apply(inputs.reshape(len(inputs), -1, inputs.shape[-1]), weight, keep)
        return product.reshape(*inputs.shape[:-1], -1).clone(), 0

    @staticmethod
    def forward(inputs: Tensor, weight: Tensor, keep: Any) -> Tensor:
        return inputs @ weight.mT

    @staticmethod
    def setup_context(context: Any, given: Any, output: Tensor) -> None:
        context.save_for_backward(*given[:2])
        context.keep = given[2]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, None, None]:
        inputs, weight = context.saved_tensors
        # A copy, since the inputs may themselves be a parameter, which is about to change.
        context.keep(Factors(weight, gradient, inputs.detach().clone()))
        return gradient @ weight if context.needs_input_grad[0] else None, None, None
