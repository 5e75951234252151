"""What `Federation.fit` returns."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from lightning import LightningModule

from flight.core import Run
from flight.errors import SetupError, check_count
from flight.server.final_models import FinalModels

if TYPE_CHECKING:
    import pandas as pd


class Result:
    """A finished run. Under torchrun or srun only rank 0 has its results; `is_server` tells.

    Its models are those that the last round scored, whatever happens later to the objects or to the run folder.
    """

    def __init__(self, run: Run, models: FinalModels | None, was_finished: bool = False) -> None:
        self._run, self._models, self._was_finished = run, models, was_finished
        self.is_server = models is not None

    @property
    def folder(self) -> Path | None:
        return self._run.folder

    @cached_property
    def metrics(self) -> "pd.DataFrame":
        """One row for each round, from round 0, with the keys of metrics.jsonl as columns."""
        import pandas as pd

        return pd.DataFrame(self._run.rows)

    @property
    def model(self) -> LightningModule | None:
        """The evaluated module, on the CPU and in evaluation mode. None if every client has its own."""
        return None if self._models is None else self._models.model

    def client_model(self, client: int) -> LightningModule:
        """The module with which a client is evaluated: what the server has for it, and its own state."""
        check_count("client", client, least=0)
        if self._models is None:
            raise SetupError("Only rank 0 has the results: check `result.is_server` first.")
        if client >= self._run.plan.clients:
            raise SetupError(f"client={client}: the ids are 0 to {self._run.plan.clients - 1}.")
        return self._models.client_model(client)
