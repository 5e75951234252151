"""What is left of a run when a signal stops it: the rounds that it completed, and the global model after them."""

from collections.abc import Iterator
from contextlib import contextmanager

from flight.core import Run, Weights
from flight.errors import Interrupted
from flight.server.final_models import InterruptedModels, models_wanted
from flight.server.result import Result


class PartialResult:
    """A signal may come after a round has changed the weights and before it has a row, so those before it are kept."""

    def __init__(self) -> None:
        self._run: Run | None = None
        self._before: tuple[int, Weights | None] = (-1, None)  # a round's number, and the weights before it

    def follow(self, run: Run) -> None:
        if models_wanted():
            self._has_global = run.plan.has_global
            self._run = run

    def before_round(self) -> None:
        if self._run is not None:
            self._before = len(self._run.rows), self._weights(self._run)

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Give an `Interrupted` that passes through its `result`."""
        try:
            yield
        except Interrupted as stop:
            if (run := self._run) is not None:
                number, weights = self._before
                weights = weights if number == len(run.rows) else self._weights(run)
                run.status = "interrupted" if run.status == "running" else run.status
                stop.result = Result(run, InterruptedModels(run, weights))
            raise

    def _weights(self, run: Run) -> Weights | None:
        return run.evaluated_weights(None) if self._has_global else None
