"""What a client rule sees of one client's turn."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from flight.core import seeding
from flight.core.local import LocalTraining
from flight.core.recorder import Recorder
from flight.core.weights import Weights
from flight.errors import SetupError

# Entries of a client's state that flight itself keeps.
PRIVATE = "private"  # tensors that were not sent, by name
OPTIMIZER = "optimizer"
EXTRA = "extra"  # what submodules give in `get_extra_state`, by path


class Call(NamedTuple):
    """What a layer was given, and what it returned."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


@dataclass
class Visit:
    """One client's training in one round, or its answer to one query.

    Attributes:
        client: The client's id, or None when work on the global model is shared out.
        round: The round's number, from 1.
        seed: The run's seed.
        data: The client's training data.
        weights: What the server sent. Read-only.
        state: A copy of the client's state, on `device`. What rules leave here comes back in its next visit.
        messages: What callbacks sent with `Round.send`, by key. Read-only.
        local: The budget. A rule may replace it in `on_receive`.
        schedule: (rounds done, length) of the learning-rate schedule. A rule may replace it in `on_receive`.
        scratch: For a rule's working values; gone after the visit.
        limit: Set in `on_receive`, it ends the training after so many of its planned steps.
        rates: The learning rate of each step so far, without those that a loss scaler skipped.
        calls: In `extra_loss`, this step's calls of each layer that a rule `watches`.
    """

    client: int | None
    round: int
    seed: int
    data: Any
    weights: Weights
    state: dict[str, Any]
    messages: dict[str, Any]
    local: LocalTraining
    schedule: tuple[int, int]
    device: torch.device
    scratch: dict[str, Any] = field(default_factory=dict)
    recorder: Recorder = field(default_factory=Recorder)
    stepping: torch.optim.Optimizer | None = None
    buffers: dict[str, Tensor] = field(default_factory=dict)
    varying: list[Hashable] = field(default_factory=list)
    optimizers: dict[int, torch.optim.Optimizer] = field(default_factory=dict)  # those that stepped, by id
    _trained: dict[int, list[tuple[str, nn.Parameter]]] = field(default_factory=dict)
    limit: int | None = None
    rates: list[float] = field(default_factory=list)
    calls: dict[nn.Module, list[Call]] = field(default_factory=dict)
    replies: dict[str, Any] = field(default_factory=dict)
    phases: Callable[..., dict[str, float]] | None = None  # the engine's means to `train`
    readers: Any = None  # and to read batches in other processes

    def log(self, name: str, value: Tensor | float) -> None:
        """Report a number under exactly this name. Several values in a visit are averaged."""
        self.recorder.add(name, value)

    def reply(self, key: str, value: Any) -> None:
        """Have `update.replies[key]` hold plain data or tensors. They count as traffic, and are not stored."""
        self.replies[key] = value

    def train(
        self, purpose: str, epochs: int | None = None, rules: Sequence[Any] = (), scheduled: bool = True
    ) -> dict[str, float]:
        """Train the module on `data` in a further phase with a fresh optimiser, and return what it logged.

        Args:
            purpose: Gives the phase random numbers of its own.
            epochs: By default the visit's budget.
            rules: The only ones that act in the phase, through `on_batch`, `extra_loss` and `adjust_gradients`.
            scheduled: If false, the phase trains at the module's own rate, as in the first round.
        """
        if self.phases is None:
            raise SetupError("visit.train serves only in run_training, personalize, adapt and on_query.")
        return self.phases(self, purpose, epochs, rules, scheduled)

    def rng(self, purpose: str) -> np.random.Generator:
        """A generator that depends only on the seed, the purpose, the round and the client."""
        return seeding.rng(self.seed, purpose, self.round, self.client or 0)

    def buffer(self, name: str, like: Tensor) -> Tensor:
        """A rule's working tensor, shaped as `like` and zero when the visit begins. Ask for it in `on_receive`.

        Unlike a tensor in `scratch`, it keeps its address from visit to visit, so a replayed step may use it.
        """
        if name not in self.buffers:
            self.buffers[name] = torch.zeros_like(like)
        return self.buffers[name]

    def vary(self, value: Hashable) -> None:
        """Name, in `on_receive`, a plain value that differs between visits and that the steps depend on.

        A step is then replayed, or stacked, only among visits with the same one.
        """
        self.varying.append(value)

    def stepped_names(self, model: nn.Module) -> set[str]:
        """The parameters that an optimiser has had in its care in this visit."""
        groups = (group for optimizer in self.optimizers.values() for group in optimizer.param_groups)
        stepped = {id(parameter) for group in groups for parameter in group["params"]}
        return {name for name, parameter in model.named_parameters() if id(parameter) in stepped}

    def trained_parameters(self, model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
        """The shared parameters that are being trained, by name.

        In `adjust_gradients` these are the ones that the optimiser is about to step, each with a gradient:
        zero, if the loss did not use it.
        """
        optimizer = self.stepping
        if id(optimizer) not in self._trained:
            chosen = [(name, p) for name, p in model.named_parameters() if name in self.weights.parameters]
            if optimizer is not None:
                stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
                chosen = [(name, p) for name, p in chosen if id(p) in stepped]
            self._trained[id(optimizer)] = chosen
        for name, parameter in self._trained[id(optimizer)]:
            if optimizer is not None and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            yield name, parameter

    def delta(self, model: nn.Module) -> Tensor:
        """The model's shared parameters minus those sent, as a new flat vector."""
        parameters = dict(model.named_parameters())
        return self.weights.subtract_from([parameters[name] for name in self.weights.layout.names])
