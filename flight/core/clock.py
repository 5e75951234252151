"""Simulated time."""

from dataclasses import dataclass

from flight.core.local import LocalTraining
from flight.core.round import Round
from flight.core.run import Plan


def visit_steps(client: int, plan: Plan, local: LocalTraining) -> int:
    """The optimiser steps planned for a client's visit, with those that rules add."""
    data = plan.data[client]
    return local.planned_steps(data) + sum(rule.extra_steps(data, local) for rule in plan.rules)


@dataclass
class Clock:
    """The simulated seconds since the run began."""

    now: float = 0.0

    def log_start(self, round: Round) -> None:
        round.log("clock/total", 0.0)

    def advance(self, round: Round, seconds: float) -> None:
        self.move_to(round, self.now + seconds)
        round.log("clock/round", seconds)

    def move_to(self, round: Round, time: float) -> None:
        round.log("clock/round", time - self.now)
        round.log("clock/total", time)
        self.now = time
