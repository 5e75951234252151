"""One round. It names no algorithm: everything particular happens in callbacks and rules."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from flight.core import Aggregator, Callback, ClientRule, Round, Run, Sampler, Update
from flight.core.codec import copy_to
from flight.core.contracts import allows
from flight.core.finite import acceptable, is_finite
from flight.core.rule import overrides
from flight.core.store import OWN
from flight.errors import RunError, SetupError, check_range


@dataclass
class RoundLoop:
    run: Run
    sampler: Sampler
    aggregator: Aggregator
    callbacks: Sequence[Callback]
    exclude_non_finite: bool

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

    def _train(self, round: Round) -> None:
        run, started = self.run, time.perf_counter()
        round.cohort = self._sample(round)
        for callback in self.callbacks:
            callback.on_round_start(round)
        updates = round.visits()
        for callback in self.callbacks:
            updates = callback.transform_updates(updates, round)
        updates = self._accept(updates, round)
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
        round.log("time/round", time.perf_counter() - started)

    def _sample(self, round: Round) -> dict[int, float]:
        name = type(self.sampler).__name__
        cohort = {int(client): float(weight) for client, weight in sorted(self.sampler.sample(round).items())}
        for client, weight in cohort.items():
            check_range(f"A client drawn by {name}", client, 0, self.run.plan.clients - 1)
            check_range(f"A weight given by {name}", weight, 0)
        if not sum(cohort.values()):
            raise SetupError(f"{name} gave no client any weight in round {round.number}.")
        return cohort

    def _accept(self, updates: Iterator[Update], round: Round) -> Iterator[Update]:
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
