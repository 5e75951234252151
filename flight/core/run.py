"""What is fixed about a run, and what changes as it goes."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from lightning import LightningModule
from torch import Tensor

from flight.core.local import LocalTraining
from flight.core.messages import MODEL, Job
from flight.core.sharing import auxiliary_names
from flight.core.store import ClientStore
from flight.core.visit import EXTRA, PRIVATE
from flight.core.weights import Weights, named_tensors


class WeightSource(Protocol):
    """The aggregator, as far as a run knows it."""

    per_client: bool
    asynchronous: bool
    needs_whole_deltas: bool

    @property
    def fewest_clients(self) -> int: ...

    def busy_clients(self) -> Collection[int]: ...

    def local_training(self, round: Any) -> LocalTraining: ...

    def weights_for(self, client: int, run: "Run") -> Weights: ...

    def evaluated_weights(self, client: int | None, run: "Run") -> Weights: ...


@dataclass(frozen=True)
class Plan:
    """The facts that hold from the first round to the last.

    Attributes:
        data: Each client's training data; `sizes` holds their lengths.
        new_model: Builds a fresh, untrained module for a client, on the CPU.
        model: Client 0's untrained module, to look at but not to change.
        same_model: False if the modules come from a factory and may differ between clients.
        initial: The shared weights before round 1.
        rules: The user's rules, then those that callbacks supplied.
        callbacks: All of them, the sampler and the aggregator first.
        local: As given, but with the loop that "auto" chose. `loop_reason` says why it is no faster one.
        frozen: Under `send_frozen=False`, the parameters that `initial` leaves out. Every new module has them.
    """

    seed: int
    rounds: int
    schedule_rounds: int
    data: Sequence[Any]
    sizes: list[int]
    clients_per_round: int
    evaluate_every: int
    local: LocalTraining
    precision: str
    new_model: Callable[[int], LightningModule]
    model: LightningModule
    same_model: bool
    initial: Weights
    aggregator: WeightSource
    rules: Sequence[Any]
    callbacks: Sequence[Any]
    loop_reason: str = ""
    frozen: frozenset[str] = frozenset()

    @property
    def clients(self) -> int:
        return len(self.sizes)

    @property
    def has_global(self) -> bool:
        """True if the server holds a whole model: no tensor that shapes a prediction stays with the clients."""
        kept = named_tensors(self.model).keys() - self.initial.keys() - auxiliary_names(self.model)
        return not (self.aggregator.per_client or kept - self.frozen)

    @property
    def personalized(self) -> bool:
        """True if a rule changes each client's model before it is scored."""
        return any(rule.personalizes for rule in self.rules)

    @property
    def personal(self) -> bool:
        """True if clients predict with models of their own."""
        return self.personalized or not self.has_global

    @property
    def scored_clients(self) -> Sequence[int | None]:
        """Whose models are scored and saved: every client's, and under None the global one."""
        return [*(range(self.clients) if self.personal else ()), *([None] if self.has_global else ())]


class Pool(Protocol):
    """Somewhere to run jobs."""

    def map(
        self, make: Callable[[int], Job], costs: Sequence[float], together: int | None = None
    ) -> Iterator[Any]:
        """The results of `make(0)`, `make(1)`, ... in that order.

        `costs` are their relative durations. Each run of `together` jobs goes to one engine at once.
        """


@dataclass
class Run:
    """The server's state.

    Attributes:
        weights: The global weights, on `device`.
        store: Per-client state. Callbacks use `store.get(client, part)` and `store.put(client, part, value)`.
        folder: The run folder, or None.
        config: The settings, as in config.yaml.
        rows: One row of metrics for each completed round, from round 0.
        summary: Entries that callbacks add to summary.json.
        status: "running", "finished", "interrupted" or "failed".
        idle_rounds: The numbers of the rounds that changed no weight.
        latest: The number of the round that this process began last, if any.
    """

    plan: Plan
    device: torch.device
    weights: Weights
    store: ClientStore
    pool: Pool
    folder: Path | None = None
    config: dict[str, Any] = field(default_factory=dict)
    rows: list[dict[str, Any]] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)
    status: str = "running"
    stop_reason: str | None = None
    idle_rounds: list[int] = field(default_factory=list)
    latest: int | None = None

    @property
    def done(self) -> bool:
        return self.stop_reason is not None or len(self.rows) > self.plan.rounds

    @property
    def lacks_last_scores(self) -> bool:
        """True if the run was stopped between two evaluations, and is now to end there."""
        return self.done and "time/evaluation" not in self.rows[-1]

    def idleness(self) -> dict[str, Any]:
        """How many of the completed rounds changed no weight, and whether any did."""
        played = len(self.rows) - 1
        idle = sum(number <= played for number in self.idle_rounds)
        return {"idle_rounds": idle, "trained": not 0 < played == idle}

    def evaluated_weights(self, client: int | None) -> Weights:
        """What the server gives to the model that is scored for a client, or under None to the global one."""
        aggregator = self.plan.aggregator
        return aggregator.evaluated_weights(client if aggregator.per_client else None, self)

    def evaluated_state(self, client: int | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """That model's tensors by name, which are read-only, and a copy of its extra state by layer."""
        own = {} if client is None else self.store.get(client) or {}
        if client is not None and self.plan.personalized:
            number = len(self.rows) - 1 if self.latest is None else self.latest
            job = Job(number, client, self.evaluated_weights(client), own, {}, MODEL, scored=True)
            (state,) = self.pool.map(lambda _: job, [1])
            return state[PRIVATE], state[EXTRA]
        return {**own.get(PRIVATE, {}), **self.evaluated_weights(client)}, deepcopy(own.get(EXTRA, {}))

    def evaluated_model(self, client: int | None = None) -> LightningModule:
        """A new module on the CPU, in evaluation mode: the global model, or a client's with its own state."""
        return loaded(self.plan.new_model(client or 0), *self.evaluated_state(client))


def loaded(model: LightningModule, values: Mapping[str, Tensor], extra: Mapping[str, Any]) -> LightningModule:
    """An untrained module, made ready as for scoring."""
    tensors = named_tensors(model)
    with torch.no_grad():
        for name, value in values.items():
            tensors[name].copy_(value)
    for path, state in extra.items():
        model.get_submodule(path).set_extra_state(state)
    model.eval()  # a module's own `train` often returns nothing
    return model
