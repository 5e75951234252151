"""One optimiser step of several clients: `vmap` over the module's own `training_step`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD

from flight.client.lean_loop import autocast_for, parameters_of, training_step, unprofiled_step
from flight.client.stacked.checks import refuse
from flight.client.stacked.layers import StackedLayers
from flight.client.stacked.stack import Rows, Stack
from flight.client.training import RETURNED, Training
from flight.core.current import Guarded, during
from flight.core.flavours import has_own
from flight.core.recorder import Tape

_PLACES = ("current_epoch", "is_last_batch", "estimated_stepping_batches", "num_training_batches")


class Unshared:
    """Stands for a number on which a stack's clients may disagree, such as `batch_idx`. Any use is an error."""

    def __init__(self, model: object) -> None:
        self.model = model

    def refuse(self, *_: Any) -> Any:
        refuse(self.model, "its step reads batch_idx, the epoch or the visit's length only now and then")


for _name in (
    "eq ne lt le gt ge bool index float hash add radd sub rsub mul rmul truediv rtruediv floordiv mod".split()
):
    setattr(Unshared, f"__{_name}__", Unshared.refuse)


@dataclass
class Place:
    """Where a step lies in the first client's visit. Unless it is `known`, the module is told only the steps done."""

    done: int
    epoch: int
    indices: Sequence[int]
    known: bool


class Taken(Tape):
    """A step's log, in which each tensor has a value for each client, and which parameters had a gradient."""

    stepped: list[bool]


@dataclass
class StackedStep:
    """`training` is that of the first of the clients, which agree in all that decides the step."""

    stack: Stack
    rows: Rows
    training: Training
    precision: str
    place: Place
    sizes: Sequence[int]

    def __call__(self, batches: Sequence[Any], capturable: bool = False) -> Taken:
        model: Any = self.training.model
        taken, optimizer = Taken(), self.rows.optimizer
        parameters, groups = parameters_of(optimizer), [dict(group) for group in optimizer.param_groups]
        vars(model)["log"], self._layers = taken.log, StackedLayers(parameters)
        try:
            for number, batch in enumerate(batches):
                taken.batch_size = self.sizes[number]
                self._train_on(batch, self._tell_place(number), taken, steps=number + 1 == len(batches))
            taken.stepped = [parameter.grad is not None for parameter in parameters]
        finally:
            del vars(model)["log"]
            for parameter in parameters:
                parameter.grad = None
        for old, new in zip(groups, optimizer.param_groups, strict=True):
            if changed := [name for name in old if old[name] is not new[name]]:
                refuse(model, f"its step sets the optimiser's {changed[0]} (local.schedule works)")
        return taken

    def _tell_place(self, number: int) -> Any:
        """Set what the module can ask its trainer, and return the batch's index."""
        training, place = self.training, self.place
        index, unshared = place.indices[number], Unshared(training.model)
        clock = training.clock
        facts = (
            clock.current_epoch + place.epoch,
            index + 1 == len(training),
            clock.estimated_stepping_batches,
            len(training),
        )
        trainer = vars(training.model.trainer)
        trainer.update(zip(_PLACES, facts if place.known else [unshared] * len(facts), strict=True))
        trainer.update(
            global_step=clock.global_step + place.done,
            max_epochs=clock.max_epochs,
            optimizers=[self.rows.optimizer],
        )
        return index if place.known else unshared

    def _train_on(self, batch: Any, index: Any, taken: Taken, steps: bool) -> None:
        model: Any = self.training.model
        outputs = self._mapped(self._forward, taken, index, batch)
        loss = outputs["loss"] / self.training.local.accumulate
        loss.sum().backward()
        outputs["loss"] = loss.detach()
        if steps:
            self._update(parameters_of(self.rows.optimizer))
            model.trainer.global_step += 1
        if not taken.has("train/loss"):
            taken.add(RETURNED, outputs["loss"], taken.batch_size)
        if has_own(model, "on_train_batch_end"):
            self._mapped(self._after_batch, taken, index, batch, outputs)

    def _forward(self, index: Any, batch: Any) -> dict[str, Tensor]:
        model = self.training.model
        if model.on_train_batch_start(batch, index) == -1:
            refuse(model, "its on_train_batch_start ends the epoch")
        with autocast_for(self.precision, self.training.visit.device):
            loss, outputs = training_step(self.training, batch, index)
        if loss is None:
            refuse(model, "its training_step returned no loss")
        return {
            **{name: value for name, value in outputs.items() if isinstance(value, Tensor)},
            "loss": loss.reshape(()),
        }

    def _after_batch(self, index: Any, batch: Any, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        self.training.model.on_train_batch_end(outputs, batch, index)
        return {}

    def _mapped(self, hook: Callable[..., dict[str, Tensor]], tape: Tape, index: Any, *inputs: Any) -> Any:
        """Run a hook for every client. What it logs must leave `vmap` as a result."""
        first = len(tape.entries)

        def one_client(tensors: dict[str, Tensor], *own: Any) -> Any:
            with self.stack.standing_in(tensors), self._layers:
                outputs = hook(index, *own)
            for entry in tape.entries[first:]:
                if isinstance(entry.value, Unshared):
                    entry.value.refuse()
            entries = enumerate(tape.entries[first:], first)
            return outputs, {
                at: entry.value.reshape(()) for at, entry in entries if isinstance(entry.value, Tensor)
            }

        with during(Guarded(partial(refuse, self.training.model), round=self.training.visit.round)):
            outputs, logged = torch.vmap(one_client, randomness="different")(self.rows.tensors, *inputs)
        for at, values in logged.items():
            tape.entries[at] = tape.entries[at]._replace(value=values)
        return outputs

    def _multiply_out(self) -> None:
        """Finish the gradients that were put off. One that only plain SGD would read goes straight to its weight."""
        optimizer, training = self.rows.optimizer, self.training
        unread = type(optimizer) is SGD and not training.gradient_rules and training.local.clip_norm is None
        groups = [
            g
            for g in optimizer.param_groups
            if unread and not (g["momentum"] or g["weight_decay"] or g["maximize"])
        ]
        rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
        while self._layers.factors:
            weight, outputs, inputs = self._layers.factors.pop()
            if weight in rates:
                weight.baddbmm_(outputs.mT, inputs, alpha=-rates[weight])
            elif weight.grad is None:
                weight.grad = torch.bmm(outputs.mT, inputs, out=self.stack.gradient_memory(self.rows, weight))
            else:
                weight.grad.baddbmm_(outputs.mT, inputs)

    @torch.no_grad()
    def _update(self, parameters: list[Tensor]) -> None:
        training, rows = self.training, self.rows
        self._multiply_out()
        if training.gradient_rules:
            visit = replace(
                training.visit, buffers=rows.buffers, stepping=rows.optimizer, recorder=Tape(), _trained={}
            )
            with self.stack.standing_in(rows.tensors):
                for rule in training.gradient_rules:
                    rule.adjust_gradients(training.model, visit)
                    if visit.recorder.entries:  # type: ignore[attr-defined]
                        refuse(training.model, f"{type(rule).__name__} logs in adjust_gradients")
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
