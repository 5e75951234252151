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
    """The facts about a run that hold from its first round to its last. flight makes it, and it is read-only.

    A rule gets it in `setup`, and a callback finds it in `run.plan`.

    Attributes:
        seed: The run's seed.
        rounds: The number of rounds that `fit` was asked to reach.
        schedule_rounds: The length of the learning-rate schedule, which is fixed when the run first starts.
        data: Each client's training data, by id.
        sizes: The number of training examples that each client has.
        clients_per_round: The number of clients that the sampler is asked to draw in a round.
        evaluate_every: The number of rounds from one evaluation to the next.
        local: How clients train. It is as you gave it, but names the loop that "auto" chose.
        precision: The precision of training, such as "32-true".
        new_model: A function from a client's id to a fresh, untrained module on the CPU.
        model: Client 0's untrained module. Look at it, but do not change it.
        same_model: False if the modules come from a function of the client's id, and so may differ.
        initial: The shared weights before round 1.
        aggregator: The run's aggregator.
        rules: All client rules, in the order in which they act: the module's own, yours, and those of callbacks.
        callbacks: All callbacks, beginning with the sampler and the aggregator.
        loop_reason: A sentence that says why no faster loop was chosen, or an empty text.
        frozen: Under `send_frozen=False`, the names of the parameters that `initial` leaves out. Every new module has
            their values.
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
        """The number of clients."""
        return len(self.sizes)

    @property
    def has_global(self) -> bool:
        """Whether the server holds a whole model, because no tensor that shapes a prediction stays with the clients."""
        kept = named_tensors(self.model).keys() - self.initial.keys() - auxiliary_names(self.model)
        return not (self.aggregator.per_client or kept - self.frozen)

    @property
    def personalized(self) -> bool:
        """Whether a rule changes each client's model before it is scored."""
        return any(rule.personalizes for rule in self.rules)

    @property
    def personal(self) -> bool:
        """Whether clients predict with models of their own, because they are personalised or there is no global one."""
        return self.personalized or not self.has_global

    @property
    def scored_clients(self) -> Sequence[int | None]:
        """The ids of the clients whose own models are scored and saved, followed by None if there is a global model."""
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
    """The server's state, which changes as the rounds go by. flight makes it.

    A callback gets it in `setup`, and finds it in `round.run`. Its field `pool` is for flight's own use.

    Attributes:
        plan: The facts that do not change.
        device: The device on which the server computes.
        weights: The global weights, on `device`.
        store: State for each client, which is saved with every checkpoint and need not fit in memory.
            `store.put(client, part, value)` keeps a copy of plain data or tensors under a name of your choice, the
            `part`. `store.get(client, part)` returns it on the CPU, or None, and you must not change it in place.
            `store.remove(client, part)` forgets it.
        folder: The run folder, or None.
        config: The run's settings, as in config.yaml.
        rows: One row of metrics for each completed round, from round 0.
        summary: Entries that callbacks add to summary.json.
        status: One of "running", "finished", "interrupted" and "failed".
        stop_reason: The reason that a callback gave to `round.stop`, or None.
        idle_rounds: The numbers of the rounds that changed no weight.
        latest: The number of the round that this process began last, or None.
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
        """Whether all rounds are complete, or a callback has stopped the run."""
        return self.stop_reason is not None or len(self.rows) > self.plan.rounds

    @property
    def lacks_last_scores(self) -> bool:
        """Whether the run is to end in a round that was not evaluated. This is for flight's own use."""
        return self.done and "time/evaluation" not in self.rows[-1]

    def idleness(self) -> dict[str, Any]:
        """How many completed rounds changed no weight, and whether any did. This is for flight's own use."""
        played = len(self.rows) - 1
        idle = sum(number <= played for number in self.idle_rounds)
        return {"idle_rounds": idle, "trained": not 0 < played == idle}

    def evaluated_weights(self, client: int | None) -> Weights:
        """Return the server's part of a model that is scored, as the aggregator's `evaluated_weights` gives it.

        Args:
            client: A client's id, or None for the global model.
        """
        aggregator = self.plan.aggregator
        return aggregator.evaluated_weights(client if aggregator.per_client else None, self)

    def evaluated_state(self, client: int | None) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return all tensors of a model that is scored, without building a module.

        Args:
            client: A client's id, or None for the global model.

        Returns:
            The tensors by name, which you must not change, and a copy of the layers' extra state by module path.
        """
        own = {} if client is None else self.store.get(client) or {}
        if client is not None and self.plan.personalized:
            number = len(self.rows) - 1 if self.latest is None else self.latest
            job = Job(number, client, self.evaluated_weights(client), own, {}, MODEL, scored=True)
            (state,) = self.pool.map(lambda _: job, [1])
            return state[PRIVATE], state[EXTRA]
        return {**own.get(PRIVATE, {}), **self.evaluated_weights(client)}, deepcopy(own.get(EXTRA, {}))

    def evaluated_model(self, client: int | None = None) -> LightningModule:
        """Return a model as it is scored, in a new module on the CPU and in evaluation mode.

        Args:
            client: A client's id, for its model with its own tensors and any personalisation, or None for the global
                model.
        """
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
