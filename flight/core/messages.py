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
    """What a client sends back after one visit.

    Aggregators and callbacks receive updates. To change one on its way, yield a `dataclasses.replace` of it from
    `transform_updates`. To test an aggregator, make some yourself.

    Args:
        client: The client's id.
        delta: The trained parameters minus those that were sent, as one vector that is laid out like `Weights.flat`.
        buffers: The shared buffers and frozen parameters after training, by name. These are values, not differences.
        size: The number of training examples that the client holds.
        examples: The number of examples that it processed in this visit, repeats included.
        metrics: The visit's `train/loss`, and whatever else the module and the rules logged.
        state: The client's new state, on any device. It is stored only if the update is accepted.
        weight: The aggregation weight that the sampler gave this client.
        faulty: Whether a simulated fault made this update. It is for logging, and a robust aggregator must not decide
            by it.
        finite_state: Whether the tensors in `state` and `replies` are free of new NaNs and infinities.
        norm: The length of `delta`, if the engine has measured it and found the whole update finite, or else None.
        replies: What the client's rules sent with `Visit.reply`, by key. It counts as traffic and is not stored.
        steps: The number of optimiser steps that the client took.
        round: The number of the round in which the update was trained.
        nbytes: What sending `delta` costs in bytes, if it is compressed. None stands for its full size.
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
