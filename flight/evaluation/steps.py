"""Scores from a module's own `test_step` or `validation_step`."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn
from torch.nn.modules.loss import _Loss
from torchmetrics import Metric, MetricCollection

from flight.core import Visit
from flight.core.batches import transferred
from flight.core.loaders import lend_hooks, scored_batches
from flight.core.recorder import Recorder


def by_step(
    model: Any, parts: Any, prefix: str, stage: str, visit: Visit, precision: str
) -> tuple[dict[str, float], dict[str, int]]:
    """What the step logs, all NaN if the module's output was not finite; and the directions that it declares."""
    recorder, directions = Recorder(prefix), {}

    def log(name: str, value: Any, *args: Any, **options: Any) -> None:
        for known in ("test/", "test_", "val/", "val_"):
            name = name.removeprefix(known)
        if isinstance(value, Metric) and value.higher_is_better is not None:
            directions[name] = 1 if value.higher_is_better else -1
        recorder.log(name, value, *args, **options)

    vars(model)["log"] = log
    lend_hooks(parts[0], model)
    step, finite = getattr(model, f"{stage}_step"), True
    indexed = is_param_in_hook_signature(step, "batch_idx", min_args=2)
    getattr(model, f"on_{stage}_epoch_start")()
    for index, (batch, size) in enumerate(
        b for data in parts for b in scored_batches(data, max(visit.local.batch_size, 32))
    ):
        recorder.batch_size = size
        with _LastOutput(model) as output:
            step(transferred(model, batch, visit.device), *([index] if indexed else []))
        finite = finite and output.finite
    getattr(model, f"on_{stage}_epoch_end")()
    recorder.end_epoch()
    scores = {key.removeprefix(f"{prefix}/"): value for key, value in recorder.results().items()}
    return (scores if finite else dict.fromkeys(scores, math.nan)), directions


class _LastOutput(ExitStack):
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
