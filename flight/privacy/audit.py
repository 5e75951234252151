"""Finds the user's code through which clients' data could reach the weights past the clip and the noise."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from flight.core import Callback, ClientRule, Round, Run, Update
from flight.core.codec import tensors_in
from flight.core.outline import content_hash
from flight.core.rule import overrides
from flight.privacy.refusals import keeps_privacy
from flight.server.guard import UNDECLARED

_REMEDY = "If it uses no client's data for another client or for the server, give it `keeps_privacy = True`."
_HOOKS = ((Callback, "supervise"), (Callback, "supervise_transform"), (ClientRule, "after_aggregate"))


class Audit:
    """A part that only watches, or that stays within one visit, is harmless. Any other must promise to keep privacy.

    Attributes:
        doubt: Why no epsilon can be given for this run, or "".
    """

    def __init__(self, run: Run, mechanism: Callback) -> None:
        self._run, self._steered, self.doubt = run, (run.plan.aggregator, mechanism), ""
        self._unknown = {
            id(each): type(each).__name__ for each in run.plan.callbacks if not keeps_privacy(each)
        }
        self._left: dict[str, Any] | None = None  # the state in which the last round ended

    def begin(self, warns: bool) -> None:
        plan, self._warns = self._run.plan, warns
        self._listeners = [
            type(callback).__name__
            for callback in plan.callbacks
            if id(callback) in self._unknown and overrides(callback, Callback, "on_row")
        ]
        earlier, self.doubt = self.doubt, ""
        if earlier:
            self._raise_doubt(earlier)
        for part in (*plan.callbacks, *plan.rules):
            for base, hook in _HOOKS:
                if isinstance(part, base) and overrides(part, base, hook) and not keeps_privacy(part):
                    self._raise_doubt(
                        f"{type(part).__name__}.{hook} sees several clients' results. {_REMEDY}"
                    )

    @contextmanager
    def watching(self, callback: Callback, round: Round) -> Iterator[None]:
        self.look_between_rounds()
        before = self._course(round) if id(callback) in self._unknown and not self.doubt else None
        yield
        if before is not None:
            self._compare(before, self._course(round), type(callback).__name__)

    def transforming(
        self, callback: Callback, transform: Callable[[Any], Any], round: Round, given: Any
    ) -> Any:
        """A transform of the updates or of their mean only watches if it hands on what it was given."""
        if id(callback) not in self._unknown or self.doubt:
            return transform(given)
        if not isinstance(given, Tensor):
            return self._streaming(callback, transform, round, given)
        before = content_hash(given)
        with self.watching(callback, round):
            mean = transform(given)
        self._compare_content("the mean delta", before, content_hash(mean), callback)
        return mean

    def _streaming(
        self, callback: Callback, transform: Callable[[Any], Any], round: Round, given: Iterator[Update]
    ) -> Iterator[Update]:
        before, after = [], []

        def noted() -> Iterator[Update]:
            for update in given:
                before.append(_content(update))
                yield update

        with self.watching(callback, round):
            updates = iter(transform(noted()))
        while True:
            with self.watching(callback, round):
                update = next(updates, None)
            if update is None:
                break
            after.append(_content(update))
            yield update
        before += map(_content, given)  # those that it never asked for
        self._compare_content("the updates", before, after, callback)

    def _compare_content(self, what: str, before: Any, after: Any, callback: Callback) -> None:
        self._compare({f"changed {what}": before}, {f"changed {what}": after}, type(callback).__name__)

    def end_round(self, round: Round) -> None:
        if carried := self._run.summary.get(UNDECLARED):
            self._raise_doubt(
                f"{', '.join(carried)} carries values from visit to visit. Keep a client's values in `visit.state`."
            )
        if round.carried and self._unknown:
            who = " or ".join(self._unknown.values())
            self._raise_doubt(f"{who} changed {', '.join(round.carried)}, which visits read. {_REMEDY}")
        if self._listeners:
            self._left = self._server()

    def look_between_rounds(self) -> None:
        if self._left is not None:
            self._compare(self._left, self._server(), " or ".join(self._listeners))
            self._left = None

    def _server(self) -> dict[str, Any]:
        run = self._run
        return {
            "changed the global weights": [_mark(tensor) for tensor in tensors_in(run.weights)],
            "changed a client's state": run.store.own_changes,
            "stopped the run": run.stop_reason,
            **{f"changed {type(part).__name__}": _attributes(part) for part in self._steered},
        }

    def _course(self, round: Round) -> dict[str, Any]:
        return {
            **self._server(),
            "changed who trains": round.present,
            "sent a message to a client": round.messages_sent,
        }

    def _compare(self, before: dict[str, Any], after: dict[str, Any], who: str) -> None:
        for deed in before:
            if before[deed] != after[deed]:
                self._raise_doubt(f"{who} {deed}, perhaps by what it saw of the clients. {_REMEDY}")

    def _raise_doubt(self, doubt: str) -> None:
        if not self.doubt:
            self.doubt = doubt
            if self._warns:
                warnings.warn(f"This run reports no epsilon, because it may not hold: {doubt}", stacklevel=2)


def _content(update: Update) -> str:
    """All of an update that can reach the weights, now or in the client's next visit."""
    return content_hash(update.client, update.delta, update.state)


def _mark(tensor: Tensor) -> int:
    """A checksum for the price of one pass."""
    return int(tensor.reshape(-1).view(torch.int32 if tensor.itemsize % 4 == 0 else torch.uint8).sum())


def _attributes(part: object) -> dict[str, Any]:
    """Its plain values, and the checksums of its tensors."""
    return {
        name: value if isinstance(value, Number | str) else [_mark(tensor) for tensor in tensors_in(value)]
        for name, value in vars(part).items()
    }
