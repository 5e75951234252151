"""One optimiser step of several clients: `vmap` over the module's own `training_step`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from flight.client.lean_loop import autocast_for, parameters_of, training_step, unprofiled_step
from flight.client.stacked.stack import Rows, Stack
from flight.client.training import RETURNED, Training
from flight.core.recorder import Tape
from flight.core.rule import overrides
from flight.errors import SetupError


class Unshared:
    """Stands for a number on which a stack's clients may disagree, such as `batch_idx`. Any use is an error."""

    def _refuse(self, *_: Any) -> Any:
        raise SetupError("It reads the batch's index or the epoch only now and then. Unset local.stack.")

    __eq__ = __ne__ = __bool__ = __index__ = __hash__ = _refuse


@dataclass
class StackedStep:
    """`training` is that of the first of the clients, which agree in all that decides the step."""

    stack: Stack
    rows: Rows
    training: Training
    precision: str
    done: int  # steps
    indices: Sequence[Any]
    sizes: Sequence[int]

    def __call__(self, batches: Sequence[Any], capturable: bool = False) -> Tape:
        """Each tensor in the log has a value for each client."""
        model: Any = self.training.model
        tape, accumulate = Tape(), self.training.local.accumulate
        vars(model)["log"], model._trainer.global_step = tape.log, self.done
        parameters = parameters_of(self.rows.optimizer)
        try:
            for number, (batch, index) in enumerate(zip(batches, self.indices, strict=True), start=1):
                tape.batch_size = self.sizes[number - 1]
                outputs = self._mapped(self._forward, tape, index, batch)
                (outputs["loss"].sum() / accumulate).backward()
                outputs["loss"] = outputs["loss"].detach() / accumulate
                if number == len(batches):
                    self._update(parameters)
                    model._trainer.global_step += 1
                if not tape.has("train/loss"):
                    tape.add(RETURNED, outputs["loss"], tape.batch_size)
                if overrides(model, LightningModule, "on_train_batch_end"):
                    self._mapped(self._after_batch, tape, index, batch, outputs)
        finally:
            del vars(model)["log"]
            for parameter in parameters:
                parameter.grad = None
        return tape

    def _forward(self, index: Any, batch: Any) -> dict[str, Tensor]:
        model = self.training.model
        if model.on_train_batch_start(batch, index) == -1:
            raise SetupError("Its on_train_batch_start ends the epoch. Unset local.stack.")
        with autocast_for(self.precision, self.training.visit.device):
            loss, outputs = training_step(model, batch, index)
        if loss is None:
            raise SetupError("Its training_step returned no loss. Unset local.stack.")
        return {**{name: value for name, value in outputs.items() if isinstance(value, Tensor)}, "loss": loss}

    def _after_batch(self, index: Any, batch: Any, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        self.training.model.on_train_batch_end(outputs, batch, index)
        return {}

    def _mapped(self, hook: Callable[..., dict[str, Tensor]], tape: Tape, index: Any, *inputs: Any) -> Any:
        """Run a hook for every client. What it logs must leave `vmap` as a result."""
        first = len(tape.entries)

        def one_client(tensors: dict[str, Tensor], *own: Any) -> Any:
            with self.stack.standing_in(tensors):
                outputs = hook(index, *own)
            entries = enumerate(tape.entries[first:], first)
            return outputs, {
                at: entry.value.reshape(()) for at, entry in entries if isinstance(entry.value, Tensor)
            }

        outputs, logged = torch.vmap(one_client, randomness="different")(self.rows.tensors, *inputs)
        for at, values in logged.items():
            tape.entries[at] = tape.entries[at]._replace(value=values)
        return outputs

    @torch.no_grad()
    def _update(self, parameters: list[Tensor]) -> None:
        training, rows = self.training, self.rows
        if training.gradient_rules:
            visit = replace(
                training.visit, buffers=rows.buffers, stepping=rows.optimizer, recorder=Tape(), _trained={}
            )
            with self.stack.standing_in(rows.tensors):
                for rule in training.gradient_rules:
                    rule.adjust_gradients(training.model, visit)
                    if visit.recorder.entries:  # type: ignore[attr-defined]
                        raise SetupError(
                            f"{type(rule).__name__} logs in adjust_gradients, so it is not elementwise."
                        )
        if training.local.clip_norm is not None:
            _clip(
                [parameter.grad for parameter in parameters if parameter.grad is not None],
                training.local.clip_norm,
            )
        unprofiled_step(rows.optimizer)


def _clip(gradients: list[Tensor], limit: float) -> None:
    """`clip_grad_norm_`, for each client."""
    columns = [gradient[:, None] if gradient.ndim == 1 else gradient for gradient in gradients]
    norms = torch.stack(
        [torch.linalg.vector_norm(column, dim=list(range(1, column.ndim))) for column in columns]
    )
    factors = (limit / (torch.linalg.vector_norm(norms, dim=0) + 1e-6)).clamp_(max=1)
    for column in columns:
        column.mul_(factors.view(-1, *[1] * (column.ndim - 1)))
