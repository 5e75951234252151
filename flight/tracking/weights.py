"""Saving the encoder as a run goes."""

from pathlib import Path
from typing import Any

from torch import nn

from flight.core import Callback, Round, Run
from flight.core.contracts import HasBackbone, HasEncoder, HasPredictor, offers
from flight.errors import SetupError, check_count
from flight.runfolder.layout import weights_path
from flight.runfolder.weights import save_tensors


class SaveEncoder(Callback):
    """Every `every` rounds and after the last, saves the evaluated backbone and projector in `encoders/`.

    With `predictor`, that is saved too. Where clients have models of their own, each gets a file.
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

    def on_round_end(self, round: Round) -> None:
        run = round.run
        last = round.number == run.plan.rounds or run.stop_reason is not None
        if run.folder is None or (round.number % self.every and not last):
            return
        for client in run.plan.scored_clients:
            self._save(
                weights_path(run.folder, round.number, client), run.evaluated_model(client), round.number
            )

    def _save(self, path: Path, model: Any, round: int) -> None:
        parts = nn.ModuleDict({"backbone": model.backbone})
        if offers(model, HasEncoder):
            parts["projector"] = model.evaluated_encoder.projector
        if self.predictor:
            parts["predictor"] = model.predictor
        save_tensors(path, parts.state_dict(), model.backbone, "backbone", round)
