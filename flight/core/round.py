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
    """One round, as the hooks of a callback see it. flight makes one for each round.

    Through it a callback logs metrics, sends messages to clients, asks them questions or stops the run.

    Attributes:
        run: The run to which the round belongs.
        number: The round's number. Training starts in round 1, and round 0 only evaluates the untrained model.
        cohort: The clients that the sampler drew, in order of id, each mapped to its aggregation weight.
        excused: The drawn clients that do not train. The others are `present`.
        seconds: The simulated time that each present client's visit takes, if a callback has set it.
        row: The metrics that were logged so far, by name.
        evaluating: True during `on_evaluate`, when queries do not count as traffic.
        evaluated: True once this round's evaluation is over.
        accepted: The clients whose updates have reached the aggregator so far.
        rejected: The clients whose updates were left out for holding NaN or infinity.
        faulty: The clients that simulated faults have taken over. A robust aggregator must not decide by it.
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
        """The global weights. They are those that were sent out until the aggregator has run, and then the new ones."""
        return self.run.weights

    @property
    def present(self) -> list[int]:
        """The ids of the clients that train in this round, in order."""
        return [client for client in self.cohort if client not in self.excused]

    def rng(self, purpose: str, *numbers: int) -> np.random.Generator:
        """Return a NumPy generator that depends only on the run's seed, this round and the arguments.

        The same call gives the same draws after a restart. It also gives them twice in a row, so keep the generator
        if you draw from it several times.

        Args:
            purpose: Any word that sets these draws apart from others, such as "noise".
            *numbers: Further whole numbers that do so, such as a client's id.
        """
        return seeding.rng(self.run.plan.seed, purpose, self.number, *numbers)

    def log(self, name: str, value: Any, client: int | None = None) -> None:
        """Put a value in this round's row of metrics, from where it reaches metrics.jsonl, `Result.metrics` and W&B.

        Args:
            name: The metric's key, such as "update/longest". Logging it again in the round replaces the value.
            value: A number, a text or a list. Tensors and arrays are turned into these.
            client: If given, the value belongs to this client, and its key is `client/<id>/<name>`.
        """
        self.row[name if client is None else f"client/{client}/{name}"] = plain(value)

    def log_clients(self, scores: Mapping[int, Mapping[str, float]]) -> None:
        """Log numbers for several clients, and under each bare name their unweighted mean.

        Args:
            scores: A mapping from each client's id to its numbers by name, as in `{0: {"val/top1": 91.0}}`.
        """
        columns = defaultdict(list)
        for client, values in scores.items():
            for name, value in values.items():
                self.log(name, value, client)
                columns[name].append(value)
        for name, column in columns.items():
            self.log(name, sum(column) / len(column))

    def log_picture(self, name: str, figure: "Figure") -> None:
        """Save a figure in the run folder, from where W&B takes it. A run without a folder drops it.

        Args:
            name: The picture's name. The file is `pictures/<name>/<round>.png`.
            figure: A Matplotlib figure.
        """
        if self.run.folder is not None:
            figure.savefig(content := BytesIO(), format="png")
            self.pictures[name] = content.getvalue()

    def stop(self, reason: str) -> None:
        """Make this round the last. It is still evaluated and stored, and the run counts as finished.

        Args:
            reason: A few words for the user, which summary.json keeps as `stop_reason`.
        """
        self.run.stop_reason = reason

    def send(self, client: int, key: str, message: Any) -> None:
        """Send a client a message along with its weights. Call it in `on_round_start`.

        Args:
            client: The id of a client in `cohort`.
            key: The name under which the client's rules find the message in `visit.messages`.
            message: Plain data or tensors. Tensors count as traffic.
        """
        self._messages[client][key] = message
        self.messages_sent += 1

    def excuse(self, client: int) -> None:
        """Keep a drawn client from training in this round. Call it in `on_round_start`.

        The client stays in `cohort` and its download still counts as traffic. Its state stays as it is.

        Args:
            client: The id of a client in `cohort`.
        """
        if self._begun or client not in self.cohort:
            raise SetupError(
                f"Client {client} cannot be excused now. "
                "Call `excuse` in `on_round_start`, for a client of `round.cohort`."
            )
        self.excused.add(int(client))

    def transform_mean(self, delta: Tensor | None) -> Tensor | None:
        """Pass an aggregator's mean delta through each callback's `transform_mean`. Call it once in `aggregate`.

        Args:
            delta: The mean delta, or None if no update has any weight.

        Returns:
            The delta to step with, or None if the weights are to stay as they are.
        """
        return delta if self.mean_transform is None else self.mean_transform(delta)

    def count_upload(self, update: Update) -> None:
        """Count an update's traffic anew, in place of what its client was charged. This is for flight's own use.

        Args:
            update: The update as it now is.
        """
        delta = update.delta.nbytes if update.nbytes is None else int(update.nbytes)
        cost = delta + count_bytes([update.buffers, update.replies])
        self.bytes_up += cost - self.uploads.get(update.client, 0)
        self.uploads[update.client] = cost

    def query(
        self, rule: Answers, clients: Iterable[int], message: Any = None, personalize: bool = True
    ) -> Iterator[tuple[int, Any]]:
        """Ask clients a question without training them, by running a rule's `on_query` on each one's evaluated model.

        Outside `on_evaluate`, the weights, the message and the answers count as traffic.

        Args:
            rule: The rule that answers. It must be the very object that a callback returned from `rules`.
            clients: The ids of the clients to ask.
            message: Plain data or tensors, which the rule finds in `visit.messages["query"]`.
            personalize: Whether, during evaluation, the rules first `personalize` each client's model.

        Returns:
            Pairs of a client's id and its answer, in the order asked. The work is done as you read them.
        """
        asked, scored = list(clients), personalize and self.evaluating
        return zip(asked, self._ask(rule, [(client, message) for client in asked], scored), strict=True)

    def query_before_visit(self, rule: Answers, clients: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """Ask clients a question on the weights that they are about to train from. Call it in `on_round_start`.

        It works like `query`, but a client of this round is charged for only one download of the weights.

        Args:
            rule: The rule that answers. It must be the very object that a callback returned from `rules`.
            clients: The ids of the clients to ask.

        Returns:
            Pairs of a client's id and its answer, in the order asked.
        """
        asked = list(clients)
        return zip(asked, self._ask(rule, [(client, None) for client in asked], early=True), strict=True)

    def share_out(self, rule: Answers, messages: Sequence[Any]) -> Iterator[Any]:
        """Spread work on the global model over the workers, by running a rule's `on_query` once for each message.

        Args:
            rule: The rule that answers, in visits whose `client` and `data` are None. It must be the very object that
                a callback returned from `rules`.
            messages: One for each piece of work. The rule finds it in `visit.messages["query"]`.

        Returns:
            The answers, in the order of the messages.
        """
        return self._ask(rule, [(None, message) for message in messages])

    def visits(self) -> Iterator[Update]:
        """Train the clients that are present, and yield their updates. This is for flight's own use."""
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
