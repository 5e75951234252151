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
    """Code that runs on the server, to watch a run or to steer it.

    Subclass it, override the hooks that you need, and pass an instance in `Federation(callbacks=[...])`. The hooks
    are listed in the order in which they are called. Samplers and aggregators are callbacks too, so they have all of
    these hooks.

    Two habits keep a run exact across restarts. Draw random numbers from `round.rng`, and never from a global
    generator. Keep whatever must outlive a round in `state_dict` or, if it belongs to one client, in `run.store`.
    Both are saved with every checkpoint.

    Attributes:
        expects_faults: Set it to True if updates with NaN or infinity are to be expected. Under `non_finite="auto"`
            they are then left out, and do not stop the run.
        row_may_wait: Set it to True if `on_row` reads nothing but its row, so that it may be called while the next
            round trains. If any callback with an `on_row` leaves it False, each round waits for the checkpoint of the
            one before.
        round_stage: Where the callback acts among the others. The stages run in the order "conditions", "faults" (the
            default), "compression" and "privacy", and callbacks of one stage run as they are listed. The last stage
            is special in three ways. Its `transform_updates` follows the check for NaN, which then never stops the
            run. Its `transform_mean` comes first, and is called even in a round without updates. And the shared
            buffers keep their values.
        keeps_privacy: True promises that no client's data reach the weights or another client through this callback,
            except by that client's own update. A subclass does not inherit the promise. False makes `ClientDP` refuse
            the callback.
    """

    expects_faults = False
    row_may_wait = False
    round_stage = "faults"
    keeps_privacy: bool | None = None

    @property
    def affects_results(self) -> bool:
        """Whether the callback is part of the run's identity, so that the run continues only with the same one.

        By default this is true if the callback transforms updates or their mean, or supplies a rule that takes part
        in training. A callback that changes results in another way, such as by excusing clients, should set
        `affects_results = True` in its class.
        """
        return _acts(self, self.rules())

    def rules(self) -> Sequence[ClientRule]:
        """Return the client rules that this callback needs. It is called once in each `fit`, before `setup`.

        They act on every client after the rules that the Federation was given, and `round.query` can ask them.
        """
        return ()

    def setup(self, run: Run) -> None:
        """Check the run and set the callback's initial state. It is called once in each `fit`, before any training.

        Raise a `SetupError` here for a run that cannot work. If the run is being continued, `load_state_dict` follows
        and replaces the initial state. Write nothing to the run folder yet, since the run may still be refused.

        Args:
            run: The run as it is before round 0.
        """

    def state_bytes(self, plan: Plan) -> int:
        """Return roughly how many bytes the callback keeps in `run.store` for each client.

        It is called before training, to check that the disk has room.

        Args:
            plan: The run's fixed facts, such as the size of its weights in `plan.initial.nbytes`.
        """
        return 0

    def on_fit_start(self, run: Run) -> None:
        """Called once when the run starts or continues, after all checks have passed and any checkpoint is loaded.

        This is the place to open a file or a connection. It is not called for a run that is already finished.

        Args:
            run: The run. If `run.rows` has entries, it is being continued.
        """

    def on_round_start(self, round: Round) -> None:
        """Called in each round from 1, after the sampler has drawn the clients and before any of them trains.

        It may `round.send` a message with a client's weights, `round.excuse` a client, or query clients.

        Args:
            round: The round, with the drawn clients in `round.cohort`.
        """

    def transform_updates(self, updates: Iterator[Update], round: Round) -> Iterator[Update]:
        """Change or drop updates on their way to the server. It is called once in each round from 1.

        Write it as a generator that yields each update, or a `dataclasses.replace` of it, in the order of arrival.
        What it yields is then checked for NaN and aggregated.

        Args:
            updates: The round's updates in order of client id, as the callbacks before this one left them. Clients
                train as the stream is read, and it can be read only once.
            round: The round in progress.

        Returns:
            The updates that go on.
        """
        return updates

    def on_update(self, update: Update, round: Round) -> None:
        """Called for each accepted update, just before the aggregator gets it. It may measure it, but not change it.

        Args:
            update: What one client sent.
            round: The round in progress. `round.weights` are still those that were sent out.
        """

    def transform_mean(self, delta: Tensor, round: Round) -> Tensor:
        """Replace the clients' mean delta. It is called once in a round, just before the server steps with it.

        It needs an aggregator whose `forms_mean` is true, such as FedAvg or a server optimiser. A round in which no
        update has any weight skips it, except under privacy.

        Args:
            delta: The mean delta, a flat vector that is laid out like `round.weights.flat`.
            round: The round in progress.

        Returns:
            The delta to step with, in the same shape.
        """
        return delta

    def on_evaluate(self, round: Round) -> None:
        """Score the models. It is called in round 0, every `evaluate_every` rounds and in the last round.

        It comes after aggregation. Put scores in the round's row with `round.log`. To reach a model, use
        `round.query`, `round.share_out` or `round.run.evaluated_model`.

        Args:
            round: The round to score. In round 0 the model is untrained and no client was drawn.
        """

    def on_round_end(self, round: Round) -> None:
        """Called at the end of each round from 1, after aggregation and any evaluation that was due.

        The round is not stored yet, so this hook may still `round.log` values or `round.stop` the run.

        Args:
            round: The round, with its metrics so far in `round.row` and the new weights in `round.weights`.
        """

    def on_row(self, row: Mapping[str, Any], run: Run) -> None:
        """Called for each round from 0, once its row of metrics and its checkpoint are safely stored.

        Report to the outside world from here, since a round that gets this far is never played again. What this hook
        changes is not in that checkpoint.

        Args:
            row: The round's metrics by name, as in metrics.jsonl. Do not change it.
            run: The run. If `row_may_wait` is true, it may already be in its next round.
        """

    def on_fit_end(self, run: Run) -> None:
        """Called once when the run ends in any way, if `on_fit_start` was called.

        Close here what that hook opened. Entries that you add to `run.summary` go into summary.json.

        Args:
            run: The run, whose `status` is now "finished", "interrupted" or "failed".
        """

    def supervise(self, callback: "Callback", round: Round) -> AbstractContextManager[None]:
        """Return a context manager that flight enters around another callback's hook.

        It is called before each callback's `on_round_start`, `on_update`, `on_evaluate` and `on_round_end`, this
        callback's included. `ClientDP` uses it to see whether a callback only watches.

        Args:
            callback: The callback whose hook is about to be called.
            round: The round in progress.
        """
        return nullcontext()

    def supervise_transform(
        self, callback: "Callback", transform: Callable[[Any], Any], round: Round, given: Any
    ) -> Any:
        """Called in place of each callback's `transform_updates` and `transform_mean`, so that it can watch them.

        Args:
            callback: The callback whose transform is due.
            transform: That callback's hook, as a function of `given` alone.
            round: The round in progress.
            given: The stream of updates, or the mean delta.

        Returns:
            The value of `transform(given)`.
        """
        return transform(given)

    def state_dict(self) -> dict[str, Any]:
        """Return what the callback must remember across a restart. It is called after `setup` and for each checkpoint.

        The state may hold tensors, arrays, numbers and text, in dicts, lists, tuples and sets.
        """
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned. It is called after `setup`, when a run is continued.

        If the same Federation is fitted again, it is also called with the state in which the callback first began.

        Args:
            state: The saved state, with its tensors on the run's device.
        """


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
    """Chooses the clients of each round, and how much each counts in the aggregate.

    Subclass it, write `sample`, and pass an instance as `Federation(sampler=...)`. It has all the hooks of a
    `Callback` too.

    Attributes:
        may_be_empty: Set it to True if a round may have no client. Otherwise an empty round is taken for a mistake.
        skips_busy_clients: Set it to True if `sample` leaves out the aggregator's `busy_clients`, and draws that many
            fewer. An asynchronous aggregator needs this.
    """

    affects_results = True
    may_be_empty = False
    skips_busy_clients = False

    @abstractmethod
    def sample(self, round: Round) -> Mapping[int, float]:
        """Choose a round's clients. It is called first of all in each round from 1.

        Args:
            round: The new round. Draw from `round.rng`, and find the clients' `sizes` and `clients_per_round` in
                `round.run.plan`.

        Returns:
            A mapping from each chosen client's id to its aggregation weight, which is 0 or more. FedAvg adds the
            deltas under these weights as they are, so they should sum to 1, at least on average.
        """


class Aggregator(Callback, ABC):
    """Turns the updates of a round into the next global weights.

    Subclass it, write `aggregate`, and pass an instance as `Federation(aggregator=...)`. It has all the hooks of a
    `Callback` too, such as `setup` and `state_dict` for state, and `rules` for a method's client half.

    Attributes:
        per_client: Set it to True if there is no global model, because `weights_for` differs between clients.
        forms_mean: Set it to True if `aggregate` passes its mean delta through `round.transform_mean`, once in every
            round, and steps with the answer.
        keeps_privacy: True promises that the next weights follow from what `round.transform_mean` returned, and from
            nothing else that clients sent. `ClientDP` needs it.
        needs_whole_deltas: Set it to True if a client's state assumes that its delta arrived as it was trained.
            Compression is then refused.
        asynchronous: Set it to True if a round does not wait for all its clients. The aggregator then keeps the
            simulated clock.
    """

    affects_results = True
    per_client = False
    forms_mean = False
    keeps_privacy: bool | None = False
    needs_whole_deltas = False
    asynchronous = False

    @property
    def fewest_clients(self) -> int:
        """The number of distinct clients that a round needs. A sampler that can never draw so many is refused."""
        return 1

    @abstractmethod
    def aggregate(self, updates: Iterator[Update], round: Round) -> Weights | None:
        """Combine a round's updates. It is called once in each round from 1, after `on_round_start`.

        Args:
            updates: The accepted updates in order of client id, of which there may be none. Clients train as the
                stream is read, and it can be read only once. Call `list` on it if you need all at a time.
            round: The round, with the weights that were sent out in `round.weights`.

        Returns:
            The next global weights, usually `round.weights.step(delta, buffers)`, or None to leave them as they are.
        """

    def busy_clients(self) -> Collection[int]:
        """Return the clients that are still at work from earlier rounds, if the aggregator is `asynchronous`.

        It is called while a round's clients are drawn. The sampler must not draw these.
        """
        return ()

    def local_training(self, round: Round) -> LocalTraining:
        """Return the budget of this round's visits. `Conditions` calls it at a round's start, for its simulated clock.

        Override it only if a rule of this aggregator replaces `visit.local`. It does not change how clients train.

        Args:
            round: The round in progress.
        """
        return round.run.plan.local

    def weights_for(self, client: int, run: Run) -> Weights:
        """Return the weights that a client is sent, which by default are the global ones.

        It is called before each visit, and may be called at other times, so it should change nothing. Every tensor of
        the module that is missing from the answer stays with the client.

        Args:
            client: The client's id.
            run: The run, with the global weights in `run.weights`.
        """
        return run.weights

    def evaluated_weights(self, client: int | None, run: Run) -> Weights:
        """Return the weights that are scored and saved, which by default are those that clients are sent.

        It is called whenever a model is scored, saved or handed out, and before each round, so it should be quick and
        change nothing. FedDyn overrides it to score the clients' mean without its correction.

        Args:
            client: A client's id if the aggregator is `per_client`, and otherwise None, for the global model.
            run: The run, with the global weights in `run.weights`.
        """
        return run.weights if client is None else self.weights_for(client, run)
