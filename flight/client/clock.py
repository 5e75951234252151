"""What a module's Trainer says of the time: that of one visit, or under `count="run"` that of the federation."""

import math
from typing import Any, NamedTuple

from flight.core import LocalTraining

LENGTHS = ("max_epochs", "max_steps", "estimated_stepping_batches")


class Clock(NamedTuple):
    """The Trainer's attributes as a visit begins."""

    current_epoch: int
    global_step: int
    max_epochs: int
    max_steps: int
    estimated_stepping_batches: int

    @classmethod
    def of(cls, local: LocalTraining, data: Any, done: int, rounds: int) -> "Clock":
        """After `done` of the schedule's `rounds`, as if the client had trained in all of them."""
        steps = local.planned_steps(data)
        if local.count != "run":
            return cls(0, 0, -1 if local.steps else local.epochs or 1, local.steps or -1, steps)
        epochs, done = epochs_in_visit(local, data), max(done, 0)
        return cls(
            done * epochs,
            done * steps,
            rounds * epochs,
            rounds * steps if local.steps else -1,
            rounds * steps,
        )


def epochs_in_visit(local: LocalTraining, data: Any) -> int:
    """One that is only begun counts too."""
    return math.ceil(local.planned_steps(data) / math.ceil(local.batches_in(data) / local.accumulate))
