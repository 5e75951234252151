"""What the loops have in common: batches, the learning rate, client rules and kept optimiser state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from flight.client.clock import Clock, epochs_in_visit
from flight.client.schedulers import Config, advance, check_scheduler, check_stepped, ticks, watches_metric
from flight.client.watching import watched
from flight.core import ClientRule, Visit, seeding
from flight.core.batches import batches_of
from flight.core.loaders import Collated, Loaded, batch_size_of
from flight.core.rule import overrides
from flight.core.visit import OPTIMIZER
from flight.errors import SetupError, check_count

LOSS_SCALE = "loss_scale"
RETURNED = "returned loss"


class Training:
    """One visit's training. Iterating over it gives one epoch's batches, shuffled anew each time."""

    def __init__(
        self,
        model: LightningModule,
        visit: Visit,
        rules: Sequence[ClientRule],
        check: Callable[[], None],
        phase: str = "",
    ) -> None:
        self.model, self.visit, self.local = model, visit, visit.local
        self.steps = self.examples = 0
        self._check, self._phase = check, phase
        self._batch_rules = [rule for rule in rules if overrides(rule, ClientRule, "on_batch")]
        self.loss_rules = [rule for rule in rules if overrides(rule, ClientRule, "extra_loss")]
        self.gradient_rules = [rule for rule in rules if overrides(rule, ClientRule, "adjust_gradients")]
        self._shuffler = visit.rng(f"shuffle{phase}")
        self._size, self._batches = len(visit.data), self.local.batches_in(visit.data)
        self.epochs = None if self.local.steps else self.local.epochs or 1
        self.total_steps = self.planned_steps = self.local.planned_steps(visit.data)
        if visit.limit is not None:
            check_count("visit.limit", visit.limit)
            self.total_steps = min(self.total_steps, visit.limit)
        self.clock = Clock.of(self.local, visit.data, *visit.schedule)
        self.batch_size = batch_size_of(visit.data, self.local.batch_size)
        self._earlier = self.clock.global_step // self.planned_steps  # the visits that the clock counts
        self._counted = False  # whether the present batch has had its step

    def __len__(self) -> int:
        return self._batches

    @property
    def dataset(self) -> Any:
        """For a module that asks `trainer.train_dataloader` for it."""
        return self.visit.data.dataset if isinstance(self.visit.data, Collated) else self.visit.data

    def order(self) -> np.ndarray:
        """The next epoch's rows."""
        return self._shuffler.permutation(self._size)[: self._batches * self.local.batch_size]

    def __iter__(self) -> Iterator[Any]:
        for batch, size in self._read():
            self._check()
            self.visit.recorder.batch_size = size
            self.examples += size
            for rule in self._batch_rules:
                batch = rule.on_batch(batch, self.visit)
            yield batch

    def _read(self) -> Iterator[tuple[Any, int]]:
        visit, size = self.visit, self.local.batch_size
        if isinstance(visit.data, Loaded):
            batches = next(self._sampled)
        elif isinstance(visit.data, Collated) or self.local.loader_workers is not None:
            batches = [rows.tolist() for rows in torch.from_numpy(self.order()).split(size)]
        else:
            return batches_of(visit.data, torch.from_numpy(self.order()), size)
        seeds = self._seeder.integers(2**32, size=len(batches)).tolist()
        return zip(visit.readers.read(visit, batches, seeds, self._check), map(len, batches), strict=True)

    @cached_property
    def _seeder(self) -> np.random.Generator:
        return self.visit.rng(f"batches{self._phase}")

    @cached_property
    def _sampled(self) -> Iterator[list[list[int]]]:
        earlier = max(self.visit.round - 1, 0) * epochs_in_visit(self.local, self.visit.data)
        return self.visit.data.epochs(int(self._shuffler.integers(2**32)), earlier)

    def by_step(self, batches: Iterator[Any]) -> Iterator[list[tuple[int, Any, int]]]:
        """An epoch's (index, batch, size), grouped by optimiser step, until the caller has counted the last."""
        recorder = self.visit.recorder
        numbered = ((index, batch, recorder.batch_size) for index, batch in enumerate(batches))
        while self.steps < self.total_steps and (group := list(islice(numbered, self.local.accumulate))):
            yield group

    def start(
        self, optimizers: Sequence[Optimizer], schedulers: Sequence[Config], scaler: Any = None
    ) -> None:
        visit, name = self.visit, type(self.model).__name__
        for config in schedulers:
            check_scheduler(config, self.model, self.local, visit.data, self._earlier + 1)
        if scaler is not None and self.gradient_rules and any(o.defaults.get("fused") for o in optimizers):
            raise SetupError(
                f"Under precision=16-mixed, {name}'s fused optimiser leaves the gradients scaled when "
                f"{type(self.gradient_rules[0]).__name__} adds to them. Use fused=False or precision=bf16-mixed."
            )
        self._optimizers, self._schedulers, self._scaler = optimizers, schedulers, scaler
        self._base = [[group["lr"] for group in optimizer.param_groups] for optimizer in optimizers]
        if schedulers or self.local.keep_optimizer:
            self._catch_up(visit.state.get(OPTIMIZER) if self.local.keep_optimizer else None)
        if scaler is not None and LOSS_SCALE in visit.state:  # or each visit would skip its first steps
            scaler.load_state_dict(visit.state[LOSS_SCALE])
        self._scale = None if scaler is None else scaler.get_scale()
        self._set_rate()
        seeding.seed_globals(
            seeding.derive(visit.seed, f"train{self._phase}", visit.round, visit.client or 0), visit.device
        )

    def _catch_up(self, kept: dict[str, Any] | None) -> None:
        """Take back what the client kept. Schedulers that count over the run are advanced instead."""
        advanced = self._advanced()
        for config in advanced:
            advance(config, self.model, ticks(config, self.local, self.visit.data, self._earlier))
        for optimizer, state in zip(self._optimizers, kept["optimizers"], strict=True) if kept else ():
            self._check_groups(optimizer, state["param_groups"], "local.keep_optimizer")
            if any(getattr(config["scheduler"], "optimizer", None) is optimizer for config in advanced):
                state = {**state, "param_groups": optimizer.state_dict()["param_groups"]}
            _restore(optimizer, state)
        for config, state in zip(self._schedulers, kept["schedulers"], strict=True) if kept else ():
            if config not in advanced:
                config["scheduler"].load_state_dict(state)

    def _advanced(self) -> list[Config]:
        return [config for config in self._schedulers if self.local.count and not watches_metric(config)]

    @property
    def steps_done(self) -> int:
        """Without a step whose batch is not yet over."""
        return self.steps - self._counted

    def with_extra_loss(self, step: Callable[[], Any], batch: Any) -> Any:
        """What `step`, the module's `training_step`, returns, with the rules' terms in its loss."""
        model, visit = self.model, self.visit
        with watched(layer for rule in self.loss_rules for layer in rule.watches(model)) as calls:
            returned = step()
        loss = returned.get("loss") if isinstance(returned, Mapping) else returned
        if loss is None:
            return returned
        self.note_loss(loss.detach() / self.local.accumulate)
        visit.calls = calls
        for rule in self.loss_rules:
            if (term := rule.extra_loss(model, batch, visit)) is not None:
                loss = loss + term
        visit.calls = {}
        return {**returned, "loss": loss} if isinstance(returned, Mapping) else loss

    def before_step(self, optimizer: Optimizer) -> None:
        """However many optimisers step on one batch, and however often, that is one step of the budget."""
        if self._counted:
            self._forget_skipped_step()
            self._note_optimizer(optimizer)
            if len(self.visit.optimizers) == 1 and not isinstance(optimizer, LBFGS):  # it has moved once more
                self.visit.rates.append(float(optimizer.param_groups[0]["lr"]))
        else:
            self.count_step(optimizer)
        self._counted = True
        self.adjust_gradients(optimizer)

    def count_step(self, optimizer: Optimizer) -> None:
        """The part of a step that does not touch the device."""
        if self.local.schedule == "linear":
            self._set_rate()
        self._note_optimizer(optimizer)
        self.visit.rates.append(float(optimizer.param_groups[0]["lr"]))
        self.steps += 1

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        self.visit.log("train/lr", optimizer.param_groups[0]["lr"])
        self.visit.optimizers[id(optimizer)] = optimizer

    def adjust_gradients(self, optimizer: Optimizer) -> None:
        if self.gradient_rules:
            self.visit.stepping = optimizer
            with torch.no_grad():
                for rule in self.gradient_rules:
                    rule.adjust_gradients(self.model, self.visit)
            self.visit.stepping = None

    def after_batch(self, outputs: Any) -> None:
        """Take what Lightning passes to `on_train_batch_end`, whose loss is divided by `accumulate`."""
        if not self.loss_rules and isinstance(outputs, dict) and outputs.get("loss") is not None:
            self.note_loss(outputs["loss"])
        if self._counted:
            self._forget_skipped_step()
        self._counted = False

    def _forget_skipped_step(self) -> None:
        if self._scaler is not None:
            before, self._scale = self._scale, self._scaler.get_scale()
            if self._scale < before:  # the gradients overflowed
                del self.visit.rates[-1:]

    def note_loss(self, loss: Tensor) -> None:
        recorder = self.visit.recorder
        if not recorder.has("train/loss"):
            recorder.add(RETURNED, loss, recorder.batch_size)

    def finish(self) -> None:
        if not self.steps:
            raise SetupError(
                f"{type(self.model).__name__} took no optimiser step. Check that configure_optimizers returns "
                "an optimiser and, under manual optimisation, that training_step steps it."
            )
        if not self.model.automatic_optimization and self.steps == self.planned_steps:
            for config in self._advanced():
                check_stepped(
                    config, self.model, ticks(config, self.local, self.visit.data, self._earlier + 1)
                )
        if self.local.keep_optimizer:
            self.visit.state[OPTIMIZER] = {
                "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
                "schedulers": [config["scheduler"].state_dict() for config in self._schedulers],
            }
        if self._scaler is not None:
            self.visit.state[LOSS_SCALE] = self._scaler.state_dict()

    def metrics(self) -> dict[str, float]:
        """All that was logged. If the module logged no loss, it is what `training_step` returned."""
        metrics = self.visit.recorder.results()
        if RETURNED in metrics:
            metrics.setdefault("train/loss", metrics.pop(RETURNED) * self.local.accumulate)
        return metrics

    def is_ending(self) -> bool:
        """Whether the step just counted is the visit's last, or the one before a last that may be short."""
        even = self._size % self.batch_size == 0 or (
            self.local.drop_last and not isinstance(self.visit.data, Loaded)
        )
        return self.total_steps - self.steps <= (not even or len(self) % self.local.accumulate > 0)

    def rate_factor(self) -> float:
        """The schedule's value for the coming step."""
        return self.local.lr_factor(*self.visit.schedule, within=min(self.steps / self.planned_steps, 1))

    def _set_rate(self) -> None:
        if self.local.schedule != "constant":
            factor = self.rate_factor()
            for optimizer, rates in zip(self._optimizers, self._base, strict=True):
                self._check_groups(optimizer, rates, "local.schedule")
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate * factor

    def _check_groups(self, optimizer: Optimizer, groups: Sequence[Any], setting: str) -> None:
        if len(optimizer.param_groups) != len(groups):
            raise SetupError(
                f"{type(self.model).__name__}'s optimiser gains parameter groups while it trains, which {setting} "
                "cannot follow. Give it all of them in configure_optimizers: a frozen parameter takes no step."
            )


def _restore(optimizer: Optimizer, state: dict[str, Any]) -> None:
    optimizer.load_state_dict(state)
    # Stored state is contiguous, but fused kernels assume that it is laid out like its parameter.
    for parameter, values in optimizer.state.items():
        for key, value in values.items():
            if isinstance(value, Tensor) and value.shape == parameter.shape and not parameter.is_contiguous():
                values[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
