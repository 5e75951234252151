"""What a callback sees of one round."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from io import BytesIO
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from torch import Tensor

from flight.core import seeding
from flight.core.codec import count_bytes
from flight.core.messages import Job, Update
from flight.core.run import Run
from flight.core.visit import Visit
from flight.core.weights import Weights
from flight.errors import SetupError
from flight.files import plain

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Answers(Protocol):
    """A client rule, as far as a round knows it."""

    def on_query(self, model: Any, visit: Visit) -> Any: ...


class Round:
    """A callback's handle on the round in progress.

    Attributes:
        number: From 1. Round 0 only evaluates the untrained model.
        cohort: This round's clients in order of id, each with the sampler's aggregation weight.
        excused: Those of them that do not train. The others are `present`.
        seconds: The simulated time that each present client's visit takes, if a callback has set it.
        row: The metrics logged so far.
        evaluating: True during `on_evaluate`, whose queries do not count as traffic.
        evaluated: True once this round's evaluation is over.
        accepted: The clients whose updates have reached the aggregator so far.
        rejected: Those whose updates were left out for holding NaN or infinity.
        faulty: Those that simulated faults have taken over. A robust rule must not decide by it.
    """

    def __init__(self, run: Run, number: int) -> None:
        self.run = run
        self.number = run.latest = number
        self.cohort: dict[int, float] = {}
        self.excused: set[int] = set()
        self.seconds: dict[int, float] = {}
        self.row: dict[str, Any] = {"round": number}
        self.evaluating = self.evaluated = False
        self.accepted: list[int] = []
        self.rejected: list[int] = []
        self.faulty: set[int] = set()
        self.pictures: dict[str, bytes] = {}
        self.bytes_down = self.bytes_up = self.messages_sent = 0
        self.uploads: dict[int, int] = {}  # each client's part of `bytes_up`
        self.mean_transform: Callable[[Tensor | None], Tensor | None] | None = None  # set by the round loop
        self.carried: list[
            str
        ] = []  # attributes and globals that visits read, and that have changed in the run
        self._begun = False
        self.marks_sent: dict[int, Tensor] = {}  # of the weights of clients that did not get the global ones
        self._messages: defaultdict[int, dict[str, Any]] = defaultdict(dict)

    @property
    def weights(self) -> Weights:
        """The global weights: those sent out until the aggregator has run, the new ones after."""
        return self.run.weights

    @property
    def present(self) -> list[int]:
        """The clients that train, in order of id."""
        return [client for client in self.cohort if client not in self.excused]

    def rng(self, purpose: str, *numbers: int) -> np.random.Generator:
        """A generator that depends only on the seed, the purpose, the round and `numbers`."""
        return seeding.rng(self.run.plan.seed, purpose, self.number, *numbers)

    def log(self, name: str, value: Any, client: int | None = None) -> None:
        """Put a number, a text or a list in this round's row; for one client as `client/<id>/<name>`."""
        self.row[name if client is None else f"client/{client}/{name}"] = plain(value)

    def log_clients(self, scores: Mapping[int, Mapping[str, float]]) -> None:
        """Log each client's numbers, and under the bare name their plain mean."""
        columns = defaultdict(list)
        for client, values in scores.items():
            for name, value in values.items():
                self.log(name, value, client)
                columns[name].append(value)
        for name, column in columns.items():
            self.log(name, sum(column) / len(column))

    def log_picture(self, name: str, figure: "Figure") -> None:
        """Save a figure as `pictures/<name>/<round>.png` in the run folder, from where W&B takes it."""
        if self.run.folder is not None:
            figure.savefig(content := BytesIO(), format="png")
            self.pictures[name] = content.getvalue()

    def stop(self, reason: str) -> None:
        """Make this round the last. The run counts as finished."""
        self.run.stop_reason = reason

    def send(self, client: int, key: str, message: Any) -> None:
        """Have `visit.messages[key]` hold plain data or tensors in the client's visit of this round."""
        self._messages[client][key] = message
        self.messages_sent += 1

    def excuse(self, client: int) -> None:
        """In `on_round_start`, keep a drawn client from training. Its download counts, and its state stays."""
        if self._begun or client not in self.cohort:
            raise SetupError(
                f"Client {client} cannot be excused now. "
                "Call `excuse` in `on_round_start`, for a client of `round.cohort`."
            )
        self.excused.add(int(client))

    def transform_mean(self, delta: Tensor | None) -> Tensor | None:
        """For an aggregator: its mean delta as the callbacks leave it.

        Give None if no update has any weight. None comes back if the weights are then to stay as they are.
        """
        return delta if self.mean_transform is None else self.mean_transform(delta)

    def count_upload(self, update: Update) -> None:
        """Count an update as it now is, in place of what was counted for its client before."""
        delta = update.delta.nbytes if update.nbytes is None else int(update.nbytes)
        cost = delta + count_bytes([update.buffers, update.replies])
        self.bytes_up += cost - self.uploads.get(update.client, 0)
        self.uploads[update.client] = cost

    def query(
        self, rule: Answers, clients: Iterable[int], message: Any = None, personalize: bool = True
    ) -> Iterator[tuple[int, Any]]:
        """(client, answer) from `rule.on_query` on each client's evaluated model, without training it.

        The rule is one that a callback supplies in `rules`. It finds `message` in `visit.messages["query"]`.
        During evaluation the rules first `personalize` the model, unless that is turned off here.
        """
        asked, scored = list(clients), personalize and self.evaluating
        return zip(asked, self._ask(rule, [(client, message) for client in asked], scored), strict=True)

    def query_before_visit(self, rule: Answers, clients: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """In `on_round_start`, `query` on the weights that a visit gets. A client that trains downloads them once."""
        asked = list(clients)
        return zip(asked, self._ask(rule, [(client, None) for client in asked], early=True), strict=True)

    def share_out(self, rule: Answers, messages: Sequence[Any]) -> Iterator[Any]:
        """The answers of `rule.on_query` on the global model to each message, computed by any worker."""
        return self._ask(rule, [(None, message) for message in messages])

    def visits(self) -> Iterator[Update]:
        """Train the clients that are present. The round loop calls this once."""
        run, clients, self._begun = self.run, self.present, True
        for client in self.excused:
            self.bytes_down += run.plan.aggregator.weights_for(client, run).nbytes
            self.bytes_down += count_bytes(self._messages.pop(client, {}))

        def job(index: int) -> Job:
            client = clients[index]
            weights, messages = run.plan.aggregator.weights_for(client, run), self._messages.pop(client, {})
            self.bytes_down += weights.nbytes + count_bytes(messages)
            if weights is not run.weights and len(weights.flat):
                self.marks_sent[client] = weights.mark()
            return Job(self.number, client, weights, run.store.held(client) or {}, messages)

        costs = [1 if run.plan.local.steps else run.plan.sizes[client] for client in clients]
        for update in run.pool.map(job, costs, together=run.plan.local.stack):
            update.weight = self.cohort[update.client]
            self.count_upload(update)
            yield update

    def _ask(
        self, rule: Answers, tasks: list[tuple[int | None, Any]], scored: bool = False, early: bool = False
    ) -> Iterator[Any]:
        run = self.run
        position = next((i for i, known in enumerate(run.plan.rules) if known is rule), None)
        if position is None:
            raise SetupError(f"Workers do not know this {type(rule).__name__}: return it from `rules()`.")
        common = None if run.plan.aggregator.per_client else run.evaluated_weights(None)

        def job(index: int) -> Job:
            client, message = tasks[index]
            weights = run.evaluated_weights(client) if common is None else common
            if early and client is not None:
                weights = run.plan.aggregator.weights_for(client, run)
            if not self.evaluating and not (early and client in self.cohort):
                self.bytes_down += weights.nbytes + count_bytes(message)
            state = {} if client is None else run.store.held(client) or {}
            return Job(self.number, client, weights, state, {"query": message}, position, scored)

        for answer in run.pool.map(job, [1] * len(tasks)):
            if not self.evaluating:
                self.bytes_up += count_bytes(answer)
            yield answer
