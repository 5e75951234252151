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
    """One client's turn in one round, as the hooks of a client rule see it. flight makes one for each turn.

    A client that answers a query gets one too. The fields `recorder`, `stepping`, `varying`, `replies`, `phases` and
    `readers` are for flight's own use.

    Attributes:
        client: The client's id. It is None under `Round.share_out`, which works on the global model.
        round: The round's number. Training starts in round 1.
        seed: The run's seed.
        data: The client's training data.
        weights: The weights that the server sent. Do not change them.
        state: A dict that lasts from one of the client's visits to the next, and is empty of your keys in the first.
            It may hold plain data and tensors, which arrive on `device`. Changes are kept only if the client's update
            is accepted.
        messages: What callbacks sent with `Round.send`, by key. Do not change it.
        local: The visit's budget and loop. A rule may replace it in `on_receive`.
        schedule: The position in the learning-rate schedule, as (rounds done, length in rounds). A rule may replace
            it in `on_receive`.
        device: The device on which the client trains.
        scratch: A dict for the rules' working values, which is gone after the visit.
        buffers: The tensors that `buffer` has made, by name.
        optimizers: A dict whose values are the optimisers that have stepped in this visit.
        limit: If a rule sets it in `on_receive`, training ends after that many of its planned steps.
        rates: The first parameter group's learning rate in each step so far, without the steps that a loss scaler
            skipped.
        calls: During `extra_loss`, a mapping from each layer that a rule `watches` to its calls in this step. Each
            call has its `args`, `kwargs` and `output`.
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
        """Report a number as a metric of this visit. It reaches the server in `update.metrics`, and the round's row.

        Args:
            name: The metric's key, which gets no prefix. Several values under one name in a visit are averaged.
            value: A number, or a tensor that holds one.
        """
        self.recorder.add(name, value)

    def reply(self, key: str, value: Any) -> None:
        """Send the server something besides the delta. Replies are not stored.

        Args:
            key: The name under which the aggregator and the callbacks find it in `update.replies`.
            value: Plain data or tensors. Tensors count as traffic.
        """
        self.replies[key] = value

    def train(
        self, purpose: str, epochs: int | None = None, rules: Sequence[Any] = (), scheduled: bool = True
    ) -> dict[str, float]:
        """Train the module on the client's data in a further phase, with a fresh optimiser.

        Call it in `run_training`, `personalize`, `adapt` or `on_query`. The phase adds nothing to the visit's own
        metrics or steps.

        Args:
            purpose: A name for the phase, from which it derives random numbers of its own.
            epochs: The number of passes over the data. By default the phase has the visit's budget.
            rules: The only rules that act in the phase, through `on_batch`, `extra_loss` and `adjust_gradients`.
            scheduled: If false, the phase ignores the learning-rate schedule and trains at the module's own rate.

        Returns:
            What the phase logged, by name, such as its "train/loss".
        """
        if self.phases is None:
            raise SetupError("visit.train serves only in run_training, personalize, adapt and on_query.")
        return self.phases(self, purpose, epochs, rules, scheduled)

    def rng(self, purpose: str) -> np.random.Generator:
        """Return a NumPy generator that depends only on the run's seed, the round, the client and the purpose.

        Args:
            purpose: Any word that sets these draws apart from others. The same word gives the same draws again.
        """
        return seeding.rng(self.seed, purpose, self.round, self.client or 0)

    def buffer(self, name: str, like: Tensor) -> Tensor:
        """Return a working tensor that is zero when the visit begins. Ask for it first in `on_receive`.

        Unlike a tensor in `scratch`, it keeps its address from visit to visit, so a step that the "graph" loop
        replays may read it. Fill it in place.

        Args:
            name: A name that no other rule uses. Asking for it again in the visit returns the same tensor.
            like: A tensor with the wanted shape, type and device.
        """
        if name not in self.buffers:
            self.buffers[name] = torch.zeros_like(like)
        return self.buffers[name]

    def vary(self, value: Hashable) -> None:
        """Declare a value that differs between visits and that the training steps depend on. Call it in `on_receive`.

        A step is then replayed as a CUDA graph, or stacked, only among visits with the same value.

        Args:
            value: A plain, hashable value, such as whether this is the client's first visit.
        """
        self.varying.append(value)

    def stepped_names(self, model: nn.Module) -> set[str]:
        """Return the names of the parameters that belong to an optimiser which has stepped in this visit.

        Args:
            model: The client's module.
        """
        groups = (group for optimizer in self.optimizers.values() for group in optimizer.param_groups)
        stepped = {id(parameter) for group in groups for parameter in group["params"]}
        return {name for name, parameter in model.named_parameters() if id(parameter) in stepped}

    def trained_parameters(self, model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield the name and the tensor of each shared parameter that is being trained.

        In `adjust_gradients` these are the ones that the optimiser is about to step. Each then has a gradient, which
        is zero if the loss did not use the parameter.

        Args:
            model: The client's module.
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
        """Return the module's shared parameters minus those that were sent, as a new vector like `weights.flat`.

        Args:
            model: The client's module.
        """
        parameters = dict(model.named_parameters())
        return self.weights.subtract_from([parameters[name] for name in self.weights.layout.names])
