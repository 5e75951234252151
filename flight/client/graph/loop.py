"""The lean loop, with each optimiser step handed to a slot's graphs."""

from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from flight.client.lean_loop import LeanLoop, parameters_of, unprofiled_step, wants_closure
from flight.client.replay import Replays, Step, When
from flight.client.training import Training
from flight.core import seeding
from flight.core.contracts import traits
from flight.core.current import Guarded, during
from flight.core.recorder import Tape
from flight.errors import SetupError


def check_optimizer(model: Any, optimizer: Optimizer, schedulers: list[Any]) -> None:
    """Only plain SGD on float32 is known to give the same bits once its rate lies in a tensor."""
    odd = None
    if type(optimizer) is not SGD:
        odd = type(optimizer).__name__
    elif wants_closure(optimizer):
        odd = "SGD with a hook before its step"
    elif schedulers:
        odd = f"the scheduler {type(schedulers[0]['scheduler']).__name__} (local.schedule works)"
    elif any(group["dampening"] for group in optimizer.param_groups):
        odd = "SGD with dampening"
    elif types := {parameter.dtype for parameter in parameters_of(optimizer)} - {torch.float32}:
        odd = f"SGD on {types.pop()}"
    if odd:
        raise SetupError(
            f"{type(model).__name__} uses {odd}, whose captured form may give other bits. "
            "local.loop=graph takes plain SGD: use that, or local.loop=lean."
        )


class _Taken(Tape):
    """A step's log, and the gradients that it leaves."""

    gradients: list[Tensor | None]


class GraphLoop(LeanLoop):
    """The optimiser is new in each visit, as in the lean loop. Its momentum and rates lie in the slot's buffers."""

    def __init__(self, training: Training, precision: str, replays: Replays, number: int) -> None:
        super().__init__(training, precision)
        check_optimizer(self.model, self.optimizer, self.schedulers)
        self._replays, self._number, self._capturable = replays, number, False
        visit, groups = training.visit, self.optimizer.param_groups
        self._parameters = parameters_of(self.optimizer)
        self._unstepped = {
            parameter for parameter in self._parameters if parameter not in self.optimizer.state
        }
        one = self._parameters[0].new_empty(())
        self._rates = [visit.buffer(f"rate {index}", one) for index in range(len(groups))]
        self._rates_held: list[float | None] = [None] * len(groups)
        for parameter in (p for group in groups if group["momentum"] for p in group["params"]):
            # From zero, a first step gives the bits of one that has no momentum yet.
            state, own = self.optimizer.state[parameter], visit.buffer(f"momentum {id(parameter)}", parameter)
            state["momentum_buffer"] = own.copy_(state["momentum_buffer"]) if state else own

    def turns(self) -> Iterator[None]:
        yield from super().turns()
        for parameter in self._unstepped:
            self.optimizer.state.pop(parameter, None)

    def _epoch(self) -> Iterator[None]:
        training, visit = self.training, self.training.visit
        key, epoch = self._key(), self.trainer.current_epoch
        rules = training.gradient_rules + training.loss_rules
        state: list[Any] = [visit.buffers, *([rules, visit.state, visit.scratch] if rules else [])]
        taken: Any = None
        for group in training.by_step(self._undrawing(self._batches())):
            indices, batches, sizes = zip(*group, strict=True)
            run = partial(self._take, training.steps, indices, sizes)
            training.count_step(self.optimizer)
            self._hold_rates()
            when = When(self._number, epoch, training.is_ending())
            full = sum(sizes) == training.batch_size * training.local.accumulate
            taken = self._replays.take(Step(run, batches, self.model, state, key, when, common=full))
            visit.recorder.extend(taken, (entry.value for entry in taken.entries))
            if self._unstepped:
                pairs = zip(self._parameters, taken.gradients, strict=True)
                self._unstepped -= {parameter for parameter, gradient in pairs if gradient is not None}
            self.trainer.global_step = training.clock.global_step + training.steps
            yield
        for parameter, gradient in zip(self._parameters, taken.gradients, strict=True):
            parameter.grad = gradient

    def _key(self) -> Hashable:
        """The plain values that a hook may have set, and that a graph would freeze."""
        model, local = self.model, self.training.local
        plain, scratch = (bool, int, float, str), traits(model).scratch_attributes
        attributes = (item for layer in model.modules() for item in vars(layer).items())
        settings = [
            (name, value) for name, value in attributes if isinstance(value, plain) and name not in scratch
        ]
        modes = [parameter.requires_grad for parameter in model.parameters()]
        groups = [
            (
                *map(id, group["params"]),
                *(value for name, value in group.items() if name not in ("params", "lr")),
            )
            for group in self.optimizer.param_groups
        ]
        budget = (local.accumulate, local.clip_norm)
        return repr((settings, modes, groups, budget)), *self.training.visit.varying

    def _undrawing(self, batches: Iterator[Any]) -> Iterator[Any]:
        """A step's batches are all read before it. With several, that would change the order of any draws."""
        if self.training.local.accumulate == 1:
            yield from batches
            return
        device = self.training.visit.device
        before = seeding.get_states(device)[-1]
        for batch in batches:
            if not torch.equal(before, seeding.get_states(device)[-1]):
                raise SetupError(
                    "The batches draw random numbers on the device that trains, which local.loop=graph cannot keep "
                    "in order under local.accumulate. Draw them in the module, or use local.loop=lean."
                )
            yield batch
            before = seeding.get_states(device)[-1]

    def _hold_rates(self) -> None:
        for index, group in enumerate(self.optimizer.param_groups):
            if self._rates_held[index] != (rate := float(group["lr"])):
                self._rates[index].fill_(rate)
                self._rates_held[index] = rate

    def _take(
        self, done: int, indices: tuple[int, ...], sizes: tuple[int, ...], batches: Any, capturable: bool
    ) -> Tape:
        model, visit, taken = self.model, self.training.visit, _Taken()
        outer = visit.recorder, model.log
        visit.recorder, vars(model)["log"], self._capturable = taken, taken.log, capturable
        self.trainer = model._trainer
        self.trainer.global_step = self.training.clock.global_step + done
        try:
            with during(Guarded(self._refuse)):
                for index, batch, taken.batch_size in zip(indices, batches, sizes, strict=True):
                    self._train_on(batch, index, steps=index == indices[-1])
        finally:
            visit.recorder, vars(model)["log"] = outer
        taken.gradients = [parameter.grad for parameter in self._parameters]
        return taken

    def _refuse(self, cause: str) -> None:
        raise SetupError(
            f"{type(self.model).__name__} cannot be replayed, as {cause}. Keep that in an attribute in "
            "on_train_start, or use local.loop=lean."
        )

    def _step(self) -> None:
        self._finish_gradients()
        plain = self.optimizer.param_groups
        if self._capturable:  # on a GPU, only the fused kernel reads its rate without waiting for it
            fused = {"fused": True, "foreach": False} if self._rates[0].is_cuda else {}
            self.optimizer.param_groups = [
                {**group, **fused, "lr": rate} for group, rate in zip(plain, self._rates, strict=True)
            ]
        try:
            unprofiled_step(self.optimizer)
        finally:
            self.optimizer.param_groups = plain
