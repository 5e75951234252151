"""Stores each round while the next one trains, and only then tells the callbacks of its row."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from typing_extensions import Self

from flight.core import Callback, Round, Run, Update, signals
from flight.core.rule import overrides
from flight.core.store import Files
from flight.runfolder.archive import Archive


class Publisher(Callback):
    """At most one round is on its way to the disk. Leaving the `with` block, in any way, waits for it."""

    def __init__(self, run: Run, archive: Archive | None, callbacks: Sequence[Callback]) -> None:
        self._run, self._archive = run, archive
        self._listeners = [each for each in callbacks if overrides(each, Callback, "on_row")]
        self._overlaps = all(map(_may_wait, self._listeners))
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="flight-checkpoint")
        self._writing: Future[Files] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._thread:
            self.settle()

    def publish(self, round: Round) -> None:
        self.settle()
        with signals.deferred():
            self._run.rows.append(round.row)
            if self._archive is None:
                self._announce()
            elif self._overlaps and round.number:  # a disk that cannot be written shows before any training
                self._writing = self._thread.submit(self._archive.writer(self._run, round))
            else:
                self._conclude(self._archive.writer(self._run, round))

    def publish_scores(self, round: Round) -> None:
        """Replace the last row by the same one with its scores."""
        with signals.deferred():
            if self._archive is not None:
                self._archive.save_scores(self._run, round)
            self._run.rows[-1] = round.row
            self._announce()

    def on_update(self, update: Update, round: Round) -> None:
        if self._writing is not None and self._writing.done():
            self.settle()

    def settle(self) -> None:
        with signals.deferred():
            writing, self._writing = self._writing, None
            if writing is not None:
                self._conclude(writing.result)

    def _conclude(self, written: Callable[[], Files]) -> None:
        try:
            self._run.store.end_flush(written())
        except BaseException:
            self._run.rows.pop()  # a round without a checkpoint has not happened
            raise
        self._announce()

    def _announce(self) -> None:
        for listener in self._listeners:
            listener.on_row(self._run.rows[-1], self._run)


def _may_wait(callback: Callback) -> bool:
    """What a class says of its own `on_row` does not hold for a subclass's."""
    for names in map(vars, (callback, *type(callback).__mro__)):
        if "row_may_wait" in names or "on_row" in names:
            return bool(names.get("row_may_wait"))
    return False
