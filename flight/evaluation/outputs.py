"""Tells whether a module's output was finite, when only its own step sees that output."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.loss import _Loss
from torchmetrics import Metric, MetricCollection


class LastOutput(ExitStack):
    """Notes what the module, or else its last layer to be called, gave. A step's own `argmax` would hide a NaN."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._last: Tensor | None = None
        for module in (model, *_layers(model)):
            self.enter_context(module.register_forward_hook(self._note))

    def _note(self, module: nn.Module, inputs: Any, output: Any) -> None:
        output = getattr(output, "logits", output)
        output = output[0] if isinstance(output, list | tuple) and output else output
        if (
            isinstance(output, Tensor)
            and output.is_floating_point()
            and not (output.is_nested or output.is_sparse)
        ):
            self._last = output

    @property
    def finite(self) -> bool:
        """Minus infinity counts as a mask, unless there is nothing else."""
        return self._last is None or not self._last.numel() or bool(self._last.max().isfinite())


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    # A hook would take a TransformerEncoderLayer off its fused kernel, which rounds differently.
    passed_over = (Metric, MetricCollection, _Loss, nn.TransformerEncoderLayer)
    for child in module.children():
        if not isinstance(child, passed_over):
            yield from _layers(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]
