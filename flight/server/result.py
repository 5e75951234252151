"""What `Federation.fit` returns."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning import LightningModule

from flight.core import Run
from flight.errors import SetupError, check_count
from flight.server.final_models import FinalModels, InterruptedModels
from flight.tracking.progress import SHOWN, scores_text

if TYPE_CHECKING:
    import pandas as pd

_SCORES = ("knn/", "val/", "test/")
_MOST_SCORES = 4  # of a module's own, in a summary


class Result:
    """What a run leaves: its metrics, its models and its folder.

    `Federation.fit` and `Experiment.fit` return one, and an `Interrupted` carries one for the rounds that were
    completed. Printing it, or ending a notebook's cell with it, shows a short summary. Its models are those of the
    last round, whatever happens later to the objects that you passed in or to the run folder.

    Attributes:
        is_server: Whether this process holds the results. Under torchrun or srun, only rank 0 does.
    """

    def __init__(
        self, run: Run, models: FinalModels | InterruptedModels | None, was_finished: bool = False
    ) -> None:
        self._run, self._models, self._was_finished = run, models, was_finished
        self.is_server = models is not None

    def __repr__(self) -> str:
        if not self.is_server:
            return "Result of a worker. Only rank 0 has the metrics and the models."
        run = self._run
        scored = [row for row in run.rows if "time/evaluation" in row]
        latest = {row["round"]: _scores(row) for row in (*scored[-1:], *run.rows[-1:])}
        lines = [f"round {number}: {text}" for number, text in latest.items() if text]
        folder = f"folder: {run.folder}" if run.folder else "folder: none, so nothing was saved"
        return "\n  ".join([f"Result: {self._progress()}, with {run.plan.clients} clients", *lines, folder])

    def _progress(self) -> str:
        run = self._run
        played = max(len(run.rows) - 1, 0)
        planned = "" if played == run.plan.rounds else f" of {run.plan.rounds}"
        reason = f" ({run.stop_reason})" if run.stop_reason else ""
        idle = f", {count} of which changed no weight" if (count := run.idleness()["idle_rounds"]) else ""
        return f"{run.status} after {played}{planned} round{'s' * (run.plan.rounds != 1)}{reason}{idle}"

    @property
    def folder(self) -> Path | None:
        """The run folder, or None if the run had no `output`."""
        return self._run.folder

    @cached_property
    def metrics(self) -> "pd.DataFrame":
        """A table with one row for each round, from round 0, and one column for each key of metrics.jsonl."""
        import pandas as pd

        return pd.DataFrame(self._run.rows)

    @property
    def model(self) -> LightningModule | None:
        """The global model as it is scored, on the CPU and in evaluation mode, or None if each client has its own."""
        return None if self._models is None else self._models.model

    def client_model(self, client: int) -> LightningModule:
        """Return the model with which one client is scored, on the CPU and in evaluation mode.

        It holds the weights that the server has for that client, and whatever the client keeps for itself.

        Args:
            client: The client's id, counted from 0.

        Raises:
            RunError: The run was interrupted, and its clients keep tensors of their own. The message says how to read
                them from the run folder.
        """
        check_count("client", client, least=0)
        if self._models is None:
            raise SetupError("Only rank 0 has the results: check `result.is_server` first.")
        if client >= self._run.plan.clients:
            raise SetupError(f"client={client}: the ids are 0 to {self._run.plan.clients - 1}.")
        return self._models.client_model(client)


def _scores(row: Mapping[str, Any]) -> str:
    """What the progress bar shows. If that has no score, the first few that the module logged follow."""
    own = [key for key, value in row.items() if key.startswith(_SCORES) and isinstance(value, int | float)]
    more = [] if SHOWN.keys() & own else [f"{key} {row[key]:.4g}" for key in own[:_MOST_SCORES]]
    return "  ".join(filter(None, [scores_text(row), *more]))
