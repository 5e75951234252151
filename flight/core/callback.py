"""The server's half of a method, and everything that watches a run."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flight.core.describe import Described
from flight.core.messages import Update
from flight.core.round import Round
from flight.core.rule import ClientRule, overrides
from flight.core.run import Plan, Run
from flight.core.weights import Weights


class Callback(Described):
    """Hooks that run on the server, listed in the order in which they are called.

    Draw random numbers from `round.rng`, never from a global generator. Keep what outlives a round in
    `state_dict` or, if it is per client, in `run.store`; both are checkpointed.
    """

    #: True if non-finite updates are to be expected, so that by default they are excluded and not fatal.
    expects_faults = False
    #: True if `on_row` reads only the row, and so may be called while the next round trains. If any callback's
    #: does not say so, each round waits for the checkpoint of the one before.
    row_may_wait = False

    @property
    def affects_results(self) -> bool:
        """If true, a run is resumed only with the same callback and arguments.

        By default it is true if the callback transforms updates, or supplies a rule that takes part in training.
        """
        return _acts(self, self.rules())

    def rules(self) -> Sequence[ClientRule]:
        """The client rules that this callback needs. `fit` asks once, before `setup`."""
        return ()

    def setup(self, run: Run) -> None:
        """Refuse what cannot work and set the initial state. A checkpoint is loaded after this."""

    def state_bytes(self, plan: Plan) -> int:
        """Roughly what this callback keeps in the store per client, for the check of disk space."""
        return 0

    def on_fit_start(self, run: Run) -> None:
        """The run is about to start or, if `run.rows` has entries, to continue."""

    def on_round_start(self, round: Round) -> None:
        """The cohort is drawn. Messages sent now go out with the weights."""

    def transform_updates(self, updates: Iterator[Update], round: Round) -> Iterator[Update]:
        """Rewrite the stream of updates, keeping client order, before they are checked and aggregated."""
        return updates

    def on_update(self, update: Update, round: Round) -> None:
        """An accepted update is on its way to the aggregator."""

    def on_evaluate(self, round: Round) -> None:
        """Log scores. Called for round 0, every `evaluate_every` rounds, and the last round."""

    def on_round_end(self, round: Round) -> None:
        """The round is aggregated, committed and, if due, evaluated."""

    def on_row(self, row: Mapping[str, Any], run: Run) -> None:
        """The round's row of metrics and its checkpoint are safely stored."""

    def on_fit_end(self, run: Run) -> None:
        """The run has ended in any way; `run.status` says how."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` gave. Its tensors arrive on the run's device."""


_ONLY_WATCH = ("setup", "state_bytes", "on_query")  # the hooks of a rule that cannot change a result


def decides(callback: Callback, rules: Sequence[ClientRule]) -> bool:
    """`callback.affects_results`, given the rules that it has supplied already."""
    by_default = inspect.getattr_static(callback, "affects_results") is vars(Callback)["affects_results"]
    return _acts(callback, rules) if by_default else callback.affects_results


def _acts(callback: Callback, rules: Sequence[ClientRule]) -> bool:
    hooks = [
        name
        for name, member in vars(ClientRule).items()
        if inspect.isfunction(member) and not name.startswith("_") and name not in _ONLY_WATCH
    ]
    trains = any(overrides(rule, ClientRule, hook) for rule in rules for hook in hooks)
    return trains or overrides(callback, Callback, "transform_updates")


class Sampler(Callback, ABC):
    """Chooses each round's clients."""

    affects_results = True

    @abstractmethod
    def sample(self, round: Round) -> Mapping[int, float]:
        """The distinct clients of this round, each with its aggregation weight."""


class Aggregator(Callback, ABC):
    """Turns a round's updates into the next weights."""

    affects_results = True
    #: True if there is no global model: `weights_for` differs between clients.
    per_client = False

    @property
    def fewest_clients(self) -> int:
        """The distinct clients that a round needs. A sampler that can never draw so many is refused."""
        return 1

    @abstractmethod
    def aggregate(self, updates: Iterator[Update], round: Round) -> Weights | None:
        """Consume the accepted updates, which come in client order and may be none.

        Return the next global weights, or None to leave them as they are.
        """

    def weights_for(self, client: int, run: Run) -> Weights:
        """What a client is sent. Every tensor that is not in it stays with the client."""
        return run.weights

    def evaluated_weights(self, client: int | None, run: Run) -> Weights:
        """What is scored and saved for a client, or for the global model if `client` is None."""
        return run.weights if client is None else self.weights_for(client, run)
