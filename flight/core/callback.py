"""The server's half of a method, and everything that watches a run."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from flight.core.describe import Described
from flight.core.local import LocalTraining
from flight.core.messages import Update
from flight.core.round import Round
from flight.core.rule import ClientRule, overrides
from flight.core.run import Plan, Run
from flight.core.weights import Weights
from flight.errors import SetupError, check_choice

STAGES = ("conditions", "faults", "compression", "privacy")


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
    #: One of `STAGES`. Callbacks act in that order, and within a stage as they are listed. Under "privacy",
    #: `transform_updates` follows the check for NaN, which then never stops the run; `transform_mean` comes first,
    #: even in an empty round; and the shared buffers keep their values.
    round_stage = "faults"
    #: True promises that no client's data reach the weights or another client through this callback, except by that
    #: client's own update. A subclass does not inherit the promise. False has `ClientDP` refuse the callback.
    keeps_privacy: bool | None = None

    @property
    def affects_results(self) -> bool:
        """If true, a run is resumed only with the same callback and arguments.

        By default it is true if the callback transforms updates or their mean, or supplies a rule that takes part
        in training.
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
        """The cohort is drawn. Messages sent now go out with the weights, and clients may be excused."""

    def transform_updates(self, updates: Iterator[Update], round: Round) -> Iterator[Update]:
        """Rewrite the stream of updates, keeping client order, before they are checked and aggregated."""
        return updates

    def on_update(self, update: Update, round: Round) -> None:
        """An accepted update is on its way to the aggregator."""

    def transform_mean(self, delta: Tensor, round: Round) -> Tensor:
        """Replace the mean delta before the server's step. The aggregator must be one that `forms_mean`."""
        return delta

    def on_evaluate(self, round: Round) -> None:
        """Log scores. Called for round 0, every `evaluate_every` rounds, and the last round."""

    def on_round_end(self, round: Round) -> None:
        """The round is aggregated, committed and, if due, evaluated."""

    def on_row(self, row: Mapping[str, Any], run: Run) -> None:
        """The round's row of metrics and its checkpoint are safely stored."""

    def on_fit_end(self, run: Run) -> None:
        """The run has ended in any way; `run.status` says how."""

    def supervise(self, callback: "Callback", round: Round) -> AbstractContextManager[None]:
        """A context around each callback's `on_round_start`, `on_update`, `on_evaluate` and `on_round_end`."""
        return nullcontext()

    def supervise_transform(
        self, callback: "Callback", transform: Callable[[Any], Any], round: Round, given: Any
    ) -> Any:
        """Stands around each callback's `transform_updates` and `transform_mean`, and returns `transform(given)`."""
        return transform(given)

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
    return trains or any(
        overrides(callback, Callback, hook) for hook in ("transform_updates", "transform_mean")
    )


def check_only(plan: Plan, kind: type, choices: str) -> None:
    """For a kind of callback of which a run can have one."""
    if len(found := [type(each).__name__ for each in plan.callbacks if isinstance(each, kind)]) > 1:
        raise SetupError(f"{' and '.join(found)} cannot be combined. Keep only {choices}.")


def check_hooks(plan: Plan) -> None:
    """Refuse callbacks that need more of each other than they offer."""
    sampler, aggregator = plan.callbacks[:2]
    for callback in plan.callbacks:
        check_choice(f"{type(callback).__name__}.round_stage", callback.round_stage, STAGES)
        if overrides(callback, Callback, "transform_mean") and not aggregator.forms_mean:
            raise SetupError(
                f"{type(callback).__name__} changes the mean delta, and {type(aggregator).__name__} forms none. Use "
                "fedavg or a server optimiser. "
                "An aggregator that calls `round.transform_mean` sets `forms_mean = True`."
            )
    if aggregator.asynchronous and not sampler.skips_busy_clients:
        raise SetupError(
            f"{type(aggregator).__name__} draws evenly among the clients that are idle, which this "
            f"{type(sampler).__name__} does not. Use the default: sampler=uniform sampler.unbiased=false."
        )


class Sampler(Callback, ABC):
    """Chooses each round's clients."""

    affects_results = True
    #: True if a round may have no client. Otherwise that is taken for a mistake.
    may_be_empty = False
    #: True if it leaves out the aggregator's `busy_clients`, and draws that many fewer.
    skips_busy_clients = False

    @abstractmethod
    def sample(self, round: Round) -> Mapping[int, float]:
        """The distinct clients of this round, each with its aggregation weight."""


class Aggregator(Callback, ABC):
    """Turns a round's updates into the next weights."""

    affects_results = True
    #: True if there is no global model: `weights_for` differs between clients.
    per_client = False
    #: True if `aggregate` passes its mean delta through `round.transform_mean`, once in every round.
    forms_mean = False
    #: Privacy needs True: the next weights follow from what `round.transform_mean` returned, and from nothing else.
    keeps_privacy: bool | None = False
    #: True if a client's state assumes that its delta arrived as it was trained, which rules out compression.
    needs_whole_deltas = False
    #: True if a round does not wait for all its clients. The aggregator then keeps the simulated clock.
    asynchronous = False

    @property
    def fewest_clients(self) -> int:
        """The distinct clients that a round needs. A sampler that can never draw so many is refused."""
        return 1

    @abstractmethod
    def aggregate(self, updates: Iterator[Update], round: Round) -> Weights | None:
        """Consume the accepted updates, which come in client order and may be none.

        Return the next global weights, or None to leave them as they are.
        """

    def busy_clients(self) -> Collection[int]:
        """If it is `asynchronous`, those still at work from earlier rounds."""
        return ()

    def local_training(self, round: Round) -> LocalTraining:
        """The budget of this round's visits, for a simulated clock. It differs only if a rule replaces it."""
        return round.run.plan.local

    def weights_for(self, client: int, run: Run) -> Weights:
        """What a client is sent. Every tensor that is not in it stays with the client."""
        return run.weights

    def evaluated_weights(self, client: int | None, run: Run) -> Weights:
        """What is scored and saved for a client, or for the global model if `client` is None."""
        return run.weights if client is None else self.weights_for(client, run)
