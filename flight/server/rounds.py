"""One round. It names no algorithm: everything particular happens in callbacks and rules."""

import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from flight.core import Aggregator, Callback, ClientRule, Round, Run, Sampler, Update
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
    _warned_of_idling = False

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
            for callback in self.callbacks:
                callback.on_round_end(round)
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
        for callback in self.callbacks:
            callback.on_round_start(round)
        updates = round.visits()
        for callback in self.callbacks:
            updates = callback.transform_updates(updates, round)
        updates = self._accept(updates, round, movement)
        weights = self.aggregator.aggregate(updates, round)
        for _ in updates:  # clients train even if the aggregator does not look at them
            pass
        if weights is not None:
            if not self.exclude_non_finite and not is_finite(weights.flat):
                raise RunError(
                    f"The aggregate of round {round.number} is not finite. Lower the learning rate."
                )
            run.weights = weights
        self._after_aggregate(round)
        if not movement.changed_weights():
            self._note_idle(round, movement.cause())
        round.log("time/round", time.perf_counter() - started)

    def _note_idle(self, round: Round, cause: str) -> None:
        self.run.idle_rounds.append(round.number)
        if not self._warned_of_idling:
            self._warned_of_idling, place = True, f" of {self.run.folder}" if self.run.folder else ""
            warnings.warn(f"Round {round.number}{place} changed no weight: {cause}", stacklevel=2)

    def _sample(self, round: Round) -> dict[int, float]:
        name = type(self.sampler).__name__
        cohort = {int(client): float(weight) for client, weight in sorted(self.sampler.sample(round).items())}
        for client, weight in cohort.items():
            check_range(f"A client drawn by {name}", client, 0, self.run.plan.clients - 1)
            check_range(f"A weight given by {name}", weight, 0)
        if not sum(cohort.values()):
            raise SetupError(f"{name} gave no client any weight in round {round.number}.")
        return cohort

    def _accept(self, updates: Iterator[Update], round: Round, movement: Movement) -> Iterator[Update]:
        """Let the finite updates through, and keep their clients' new state."""
        run, accepted, rejected = self.run, round.accepted, round.rejected
        transformed = any(overrides(callback, Callback, "transform_updates") for callback in self.callbacks)
        for update in updates:
            if transformed:  # what the engine measured may no longer hold
                update.norm = None
            if not acceptable(update, run.plan.initial):
                if not self.exclude_non_finite:
                    raise RunError(
                        f"Client {update.client} returned NaN or infinity in round {round.number}. Lower the "
                        "learning rate, set local.clip_norm, or leave such updates out with non_finite=exclude."
                    )
                rejected.append(update.client)
                continue
            movement.see(update)
            if update.state or run.store.held(update.client):
                run.store.put(update.client, OWN, update.state, copy=False)
            accepted.append(update.client)
            for callback in self.callbacks:
                callback.on_update(update, round)
            yield update
        round.log("updates/accepted", len(accepted))
        round.log("updates/rejected", len(rejected))
        if rejected:
            round.log("updates/rejected_clients", rejected)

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
        for callback in self.callbacks:
            callback.on_evaluate(round)
        round.evaluating, round.evaluated = False, True
        round.log("time/evaluation", time.perf_counter() - started)
