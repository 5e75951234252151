"""Saving the encoder as a run goes."""

from typing import Any

from torch import nn

from flight.core import Callback, Round, Run
from flight.core.contracts import HasBackbone, HasEncoder, HasPredictor, offers
from flight.errors import SetupError, check_count
from flight.runfolder.layout import weights_path
from flight.runfolder.weights import save_model


class SaveEncoder(Callback):
    """Saves the evaluated backbone and projector in the run folder's `encoders/`, as the run goes.

    Where clients have models of their own, each gets a file. Without a run folder, nothing is saved.

    Args:
        every: The number of rounds between saves. The last round is always saved.
        predictor: Whether to save the module's `predictor` too, as BYOL and SimSiam have one.
    """

    def __init__(self, every: int = 10, predictor: bool = False) -> None:
        check_count("save.every", every)
        self.every, self.predictor = every, predictor

    def setup(self, run: Run) -> None:
        model, name = run.plan.model, type(run.plan.model).__name__
        if not (offers(model, HasBackbone) and isinstance(model.backbone, nn.Module)):
            raise SetupError(f"{name} has no `backbone` to save. Use save.every=null.")
        if self.predictor and not (offers(model, HasPredictor) and isinstance(model.predictor, nn.Module)):
            raise SetupError(f"{name} has no `predictor` to save. Use save.predictor=false.")

    def on_fit_start(self, run: Run) -> None:
        self._saved: int | None = None

    def on_round_end(self, round: Round) -> None:
        if round.number % self.every == 0 or round.number == round.run.plan.rounds:
            self._save(round.run, round.number)

    def on_fit_end(self, run: Run) -> None:
        # Only now is it certain which round is the last: any callback may stop the run.
        if run.status == "finished" and len(run.rows) - 1 not in (0, self._saved):
            self._save(run, len(run.rows) - 1)

    def _save(self, run: Run, round: int) -> None:
        if run.folder is None:
            return
        for client in run.plan.scored_clients:
            model: Any = run.evaluated_model(client)
            parts = nn.ModuleDict({"backbone": model.backbone})
            if offers(model, HasEncoder):
                parts["projector"] = model.evaluated_encoder.projector
            if self.predictor:
                parts["predictor"] = model.predictor
            save_model(weights_path(run.folder, round, client), model, round, parts)
        self._saved = round
