"""Clients that drop out or straggle, on a simulated clock."""

import math
from collections.abc import Sequence
from typing import Any

from lightning import LightningModule

from flight.core import Callback, ClientRule, LocalTraining, Plan, Round, Run, Visit, seeding
from flight.core.callback import check_only
from flight.core.clock import Clock, visit_steps
from flight.errors import SetupError, check_choice, check_positive, check_range
from flight.errors.types import type_exports

__all__ = ["Conditions"]
_LIMIT = "conditions_limit"
_SLACK = 1 + 1e-12  # so that three steps of 0.1 seconds meet a deadline of 0.3


class Conditions(Callback):
    """A callback that makes clients drop out or run late, on a simulated clock that never reads real time.

    A client that is lost is sent the weights, does not train, and keeps its state. Transfers take no time.

    Args:
        dropout: The chance that a drawn client drops out, anew in each round.
        step_seconds: The simulated seconds that one optimiser step takes, as one number or a list with one for each
            client.
        spread: How much the clients' speeds differ. Each one's time is multiplied by exp(`spread` · x), where x is a
            standard normal draw that the seed fixes for the whole run.
        deadline: The simulated seconds that the server waits in a round. By default it waits for everybody.
        late: What happens to a client that would miss the deadline. Under "drop" it is lost, and under "partial" it
            takes as many steps as fit.
    """

    affects_results = True
    round_stage = "conditions"

    def __init__(
        self,
        dropout: float = 0.0,
        step_seconds: float | Sequence[float] = 1.0,
        spread: float = 0.0,
        deadline: float | None = None,
        late: str = "drop",
    ) -> None:
        self.step_seconds = list(step_seconds) if isinstance(step_seconds, Sequence) else step_seconds
        for seconds in self.step_seconds if isinstance(self.step_seconds, list) else [self.step_seconds]:
            check_positive("conditions.step_seconds", seconds)
        check_range("conditions.dropout", dropout, 0, 1)
        check_range("conditions.spread", spread, 0, 10)
        check_choice("conditions.late", late, ("drop", "partial"))
        if deadline is not None:
            check_positive("conditions.deadline", deadline)
        elif late == "partial":
            raise SetupError(
                "conditions.late=partial cuts visits short at a deadline. Set conditions.deadline."
            )
        self.dropout, self.spread, self.deadline, self.late = dropout, spread, deadline, late

    def rules(self) -> Sequence[ClientRule]:
        return (StopAtDeadline(),) if self.late == "partial" else ()

    def setup(self, run: Run) -> None:
        plan, self._clock = run.plan, Clock()
        check_only(plan, Conditions, "one that has both drop-out and stragglers")
        if isinstance(self.step_seconds, list) and len(self.step_seconds) != plan.clients:
            raise SetupError(
                f"conditions.step_seconds has {len(self.step_seconds)} values for {plan.clients} clients. "
                "Give one for each client, or a single number."
            )
        if self.deadline is not None:
            self._check_deadline(plan)

    def _check_deadline(self, plan: Plan) -> None:
        aggregator = plan.aggregator
        if aggregator.asynchronous:
            raise SetupError(
                f"{type(aggregator).__name__} waits for no deadline. "
                "Unset conditions.deadline, or use aggregator=fedavg."
            )
        for rule in plan.rules if self.late == "partial" else ():
            if rule.extra_steps(plan.data[0], plan.local):
                raise SetupError(
                    f"conditions.late=partial cannot cut short a visit of {type(rule).__name__}, which has several "
                    "phases. Use conditions.late=drop."
                )
        everybody = range(plan.clients)
        if not any(self._steps(client, plan, plan.local)[1] for client in everybody):
            least = min(
                self._pace(client, plan)
                * (1 if self.late == "partial" else visit_steps(client, plan, plan.local))
                for client in everybody
            )
            raise SetupError(
                f"conditions.deadline={self.deadline} loses every client: the fastest needs {least:.6g} seconds. "
                "Raise the deadline, or shorten the visits."
            )

    def on_round_start(self, round: Round) -> None:
        plan, dropped, self._late = round.run.plan, 0, 0
        local = plan.aggregator.local_training(round)
        for client in round.cohort:
            if self.dropout and round.rng("dropout", client).random() < self.dropout:
                dropped += 1
                round.excuse(client)
                continue
            planned, taken = self._steps(client, plan, local)
            round.seconds[client] = taken * self._pace(client, plan)
            self._late += taken < planned
            if not taken:
                round.excuse(client)
            elif taken < planned:
                round.send(client, _LIMIT, taken)
        round.log("conditions/dropped", dropped)
        round.log("conditions/late", self._late)

    def on_evaluate(self, round: Round) -> None:
        if not round.number:
            self._clock.log_start(round)

    def on_round_end(self, round: Round) -> None:
        if round.run.plan.aggregator.asynchronous:  # it knows when its rounds end
            return
        if self.deadline is not None and (round.excused or self._late):
            self._clock.advance(round, float(self.deadline))
        else:
            self._clock.advance(round, max((round.seconds[client] for client in round.present), default=0.0))

    def _pace(self, client: int, plan: Plan) -> float:
        """The seconds that a step takes this client."""
        usual = self.step_seconds[client] if isinstance(self.step_seconds, list) else self.step_seconds
        draw = seeding.rng(plan.seed, "client speed", client).standard_normal() if self.spread else 0.0
        return float(usual) * math.exp(self.spread * draw)

    def _steps(self, client: int, plan: Plan, local: LocalTraining) -> tuple[int, int]:
        """The steps planned for a client, and those that the deadline lets it take."""
        planned = visit_steps(client, plan, local)
        fitting = math.inf if self.deadline is None else self.deadline / self._pace(client, plan) * _SLACK
        if planned <= fitting:
            return planned, planned
        return planned, math.floor(fitting) if self.late == "partial" else 0

    def state_dict(self) -> dict[str, Any]:
        return {"clock": self._clock.now}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._clock = Clock(state["clock"])


class StopAtDeadline(ClientRule):
    """Ends a late client's visit after the steps that fit."""

    fastest_loop = "graph"

    def on_receive(self, model: LightningModule, visit: Visit) -> None:
        visit.limit = visit.messages.get(_LIMIT, visit.limit)


type_exports(globals())
