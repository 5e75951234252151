"""What travels between the server and a client."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from flight.core.weights import Weights

MODEL = -1  # as a job's rule, it asks for the module's own tensors and extra state


@dataclass
class Job:
    """All that a worker needs for one visit, or for one query if `rule` names the rule that answers.

    A query that is `scored` finds the model as the rules' `personalize` leaves it.
    """

    round: int
    client: int | None
    weights: Weights
    state: dict[str, Any]
    messages: dict[str, Any]
    rule: int | None = None
    scored: bool = False

    def __str__(self) -> str:
        if self.client is None:
            return f"The global model's evaluation in round {self.round}"
        return f"Client {self.client}{'' if self.rule is None else ' (queried)'} in round {self.round}"


@dataclass
class Update:
    """The result of one visit.

    Attributes:
        client: The client's id.
        delta: Trained minus sent, laid out like `Weights.flat`.
        buffers: The shared buffers and frozen parameters after training (values, not differences).
        size: Examples that the client holds.
        examples: Examples processed in this visit, repeats included.
        metrics: `train/loss` and whatever the module and the rules logged.
        state: The client's new state, on any device. It is stored only if the update is accepted.
        weight: The aggregation weight that the sampler gave this client.
        faulty: Set by simulated faults, for logging. A robust rule must not decide by it.
        finite_state: Whether the tensors in `state` and `replies` are free of new NaNs and infinities.
        norm: The length of `delta`, if the engine has measured it and found the whole update finite.
        replies: What rules sent with `Visit.reply`, by key. It counts as traffic and is not stored.
        steps: The optimiser steps taken.
        round: The round in which it was trained.
        nbytes: What sending `delta` costs. None is its dense size.
    """

    client: int
    delta: Tensor
    buffers: dict[str, Tensor] = field(default_factory=dict)
    size: int = 1
    examples: int = 1
    metrics: dict[str, float] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)
    weight: float = 1.0
    faulty: bool = False
    finite_state: bool = True
    norm: float | None = field(default=None, kw_only=True)
    replies: dict[str, Any] = field(default_factory=dict, kw_only=True)
    steps: int = field(default=0, kw_only=True)
    round: int = field(default=0, kw_only=True)
    nbytes: int | None = field(default=None, kw_only=True)
