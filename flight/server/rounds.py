"""One round. It names no algorithm: everything particular happens in callbacks and rules."""

import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from flight.core import Aggregator, Callback, ClientRule, Round, Run, Sampler, Update, Weights
from flight.core.callback import STAGES
from flight.core.codec import copy_to
from flight.core.contracts import allows
from flight.core.finite import acceptable, is_finite
from flight.core.rule import overrides
from flight.core.store import OWN
from flight.errors import RunError, SetupError, check_range
from flight.server.idling import Movement


@dataclass
class RoundLoop:
    run: Run
    sampler: Sampler
    aggregator: Aggregator
    callbacks: Sequence[Callback]
    exclude_non_finite: bool
    _warned_of_idling = _warned_of_buffers = False

    def __post_init__(self) -> None:
        self.callbacks = sorted(self.callbacks, key=lambda callback: STAGES.index(callback.round_stage))
        self._by_hook: dict[str, list[Callback]] = {}
        self._private = any(map(_is_private, self.callbacks))
        self._supervisors = self._having("supervise")

    def play(self) -> Round:
        """Play the next round. Round 0 only evaluates."""
        run = self.run
        round = Round(run, len(run.rows))
        run.store.round = round.number
        if round.number:
            self._train(round)
        due = round.number % run.plan.evaluate_every == 0 or round.number == run.plan.rounds
        if due:
            self._evaluate(round)
        if round.number:
            self._call("on_round_end", round)
        if run.stop_reason is not None and not due:  # this round has turned out to be the last
            self._evaluate(round)
        return round

    def score_last(self) -> Round:
        """Evaluate the last round that was played, which did not know that it would be the last."""
        run, (*earlier, last), reason = self.run, self.run.rows, self.run.stop_reason
        round = Round(run, last["round"])
        round.row, run.rows = dict(last), earlier  # as the callbacks would have found them
        try:
            self._evaluate(round)
        finally:
            run.rows, run.stop_reason = [*earlier, last], reason
        return round

    @cached_property
    def _personal(self) -> bool:
        return not self.run.plan.has_global

    def _train(self, round: Round) -> None:
        run, started, movement = self.run, time.perf_counter(), Movement(round, self._personal)
        round.cohort = self._sample(round)
        self._call("on_round_start", round)
        weights = self._aggregate(self._accept(self._arrivals(round), round, movement), round)
        if weights is not None:
            if not self.exclude_non_finite and not is_finite(weights.flat):
                raise RunError(
                    f"The aggregate of round {round.number} is not finite. Lower the learning rate."
                )
            run.weights = weights
        self._after_aggregate(round)
        if not movement.changed_weights():
            self._note_idle(round, movement.cause())
        elif not (self._private or self._warned_of_buffers) and (name := movement.ignored_buffer()):
            self._warn_of_buffers(name)
        round.log("time/round", time.perf_counter() - started)

    def _having(self, hook: str) -> list[Callback]:
        if hook not in self._by_hook:
            self._by_hook[hook] = [each for each in self.callbacks if overrides(each, Callback, hook)]
        return self._by_hook[hook]

    def _call(self, hook: str, round: Round, *before: Update) -> None:
        for callback in self._having(hook):
            with ExitStack() as supervised:
                for supervisor in self._supervisors:
                    supervised.enter_context(supervisor.supervise(callback, round))
                getattr(callback, hook)(*before, round)

    def _transform(self, callback: Callback, hook: str, round: Round, given: Any) -> Any:
        def own(value: Any) -> Any:
            return getattr(callback, hook)(value, round)

        transform: Any = own
        for supervisor in self._having("supervise_transform"):
            transform = partial(supervisor.supervise_transform, callback, transform, round)
        return transform(given)

    def _note_idle(self, round: Round, cause: str) -> None:
        self.run.idle_rounds.append(round.number)
        if round.present and not self._warned_of_idling:  # a round that nobody came to is no mistake
            self._warned_of_idling, place = True, f" of {self.run.folder}" if self.run.folder else ""
            warnings.warn(f"Round {round.number}{place} changed no weight: {cause}", stacklevel=2)

    def _warn_of_buffers(self, name: str) -> None:
        self._warned_of_buffers = True
        warnings.warn(
            f"Clients change the buffer {name}, but {type(self.aggregator).__name__}.aggregate leaves all buffers "
            "as they were, so the global model is scored with stale ones. Pass new ones, as in "
            "`round.weights.step(delta, mean.buffers())` with a RunningMean of the updates. "
            "If you mean to keep them, pass `round.weights.buffers`.",
            stacklevel=2,
        )

    def _sample(self, round: Round) -> dict[int, float]:
        name = type(self.sampler).__name__
        cohort = {int(client): float(weight) for client, weight in sorted(self.sampler.sample(round).items())}
        for client, weight in cohort.items():
            check_range(f"A client drawn by {name}", client, 0, self.run.plan.clients - 1)
            check_range(f"A weight given by {name}", weight, 0)
        if not sum(cohort.values()) and (cohort or not self.sampler.may_be_empty):
            remedy = "" if cohort else " If a round may be empty, give it `may_be_empty = True`."
            raise SetupError(f"{name} gave no client any weight in round {round.number}.{remedy}")
        if busy := cohort.keys() & self.aggregator.busy_clients():
            raise SetupError(f"{name} drew client {min(busy)}, which is still at work. Use sampler=uniform.")
        return cohort

    def _arrivals(self, round: Round) -> Iterator[Update]:
        """The finite updates, as the callbacks leave them."""
        updates, transforms = round.visits(), self._having("transform_updates")
        for callback in filterfalse(_is_private, transforms):
            updates = _counted(self._transform(callback, "transform_updates", round, updates), round)
        updates = self._finite(updates, round, transformed=bool(transforms))
        for callback in filter(_is_private, transforms):
            updates = self._transform(callback, "transform_updates", round, updates)
        return updates

    def _finite(self, updates: Iterator[Update], round: Round, transformed: bool) -> Iterator[Update]:
        for update in updates:
            if transformed:  # what the engine measured may no longer hold
                update.norm = None
            if acceptable(update, self.run.plan.initial):
                yield update
            elif self.exclude_non_finite or self._private:
                round.rejected.append(update.client)
            else:
                raise RunError(
                    f"Client {update.client} returned NaN or infinity in round {round.number}. Lower the "
                    "learning rate, set local.clip_norm, or leave such updates out with non_finite=exclude."
                )

    def _accept(self, updates: Iterator[Update], round: Round, movement: Movement) -> Iterator[Update]:
        """Keep each client's new state as its update goes by."""
        run, accepted, rejected = self.run, round.accepted, round.rejected
        for update in updates:
            movement.see(update)
            if update.state or run.store.held(update.client):
                run.store.put(update.client, OWN, update.state, copy=False)
            accepted.append(update.client)
            self._call("on_update", round, update)
            yield update
        round.log("updates/accepted", len(accepted))
        round.log("updates/rejected", len(rejected))
        if rejected:
            round.log("updates/rejected_clients", rejected)

    def _aggregate(self, updates: Iterator[Update], round: Round) -> Weights | None:
        transforms = sorted(self._having("transform_mean"), key=_is_private, reverse=True)
        sent, calls = round.weights, 0

        def transform(delta: Tensor | None) -> Tensor | None:
            nonlocal calls
            calls += 1
            _exhaust(updates)
            if delta is None and not self._private:
                return None
            delta = torch.zeros_like(sent.flat) if delta is None else delta
            for callback in transforms:
                delta = self._transform(callback, "transform_mean", round, delta)
                if not isinstance(delta, Tensor) or delta.shape != sent.flat.shape:
                    raise SetupError(
                        f"{type(callback).__name__}.transform_mean must return a tensor like its delta."
                    )
            return delta

        round.mean_transform = transform
        weights = self.aggregator.aggregate(updates, round)
        round.mean_transform = None
        _exhaust(updates)  # clients train even if the aggregator does not look at them
        if transforms and (self._private or weights is not None) and (calls != 1 or weights is None):
            raise SetupError(
                f"{type(transforms[0]).__name__} changes the mean delta, so in every round "
                f"{type(self.aggregator).__name__}.aggregate must call `round.transform_mean` once, and step with it."
            )
        return replace(weights, buffers=sent.buffers) if self._private and weights is not None else weights

    def _after_aggregate(self, round: Round) -> None:
        store = self.run.store
        rules = [rule for rule in self.run.plan.rules if overrides(rule, ClientRule, "after_aggregate")]
        logged: dict[int, dict[str, float]] = {}
        # A rule that does not know of the faster loops may count on state that lies on the CPU.
        read = store.held if all(allows(rule, "graph") for rule in rules) else store.get
        for client in round.accepted if rules else ():
            state, logged[client] = read(client) or {}, {}
            had_state = bool(state)
            for rule in rules:
                logged[client].update(rule.after_aggregate(state, client, round) or {})
            if state or had_state:
                store.put(client, OWN, copy_to(state), copy=False)
        round.log_clients(logged)

    def _evaluate(self, round: Round) -> None:
        started, round.evaluating = time.perf_counter(), True
        self._call("on_evaluate", round)
        round.evaluating, round.evaluated = False, True
        round.log("time/evaluation", time.perf_counter() - started)


def _is_private(callback: Callback) -> bool:
    return callback.round_stage == "privacy"


def _counted(updates: Iterator[Update], round: Round) -> Iterator[Update]:
    for update in updates:
        if update.nbytes is not None:
            round.count_upload(update)
        yield update


def _exhaust(updates: Iterator[Update]) -> None:
    for _ in updates:
        pass
