"""Weights as safetensors files that say which backbone they hold."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flight.core import Callback, Round, Run
from flight.core.codec import weights_file
from flight.core.contracts import HasBackbone, HasEncoder, HasPredictor, Rebuilds, offers
from flight.errors import SetupError, check_count
from flight.files import write_atomic


def save_model(path: Path, model: nn.Module, round: int) -> None:
    """The module's `state_dict`."""
    backbone = model.backbone if offers(model, HasBackbone) else None
    prefix = next((name for name, module in model.named_modules() if module is backbone), None)
    _save(path, model.state_dict(), backbone, prefix, round)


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
        stem = run.folder / "encoders" / f"round-{round.number:06d}"
        if not run.plan.personal:
            self._save(stem.with_suffix(".safetensors"), run.evaluated_model(), round.number)
            return
        for client in range(run.plan.clients):
            self._save(stem / f"{client}.safetensors", run.evaluated_model(client), round.number)

    def _save(self, path: Path, model: Any, round: int) -> None:
        parts = nn.ModuleDict({"backbone": model.backbone})
        if offers(model, HasEncoder):
            parts["projector"] = model.evaluated_encoder.projector
        if self.predictor:
            parts["predictor"] = model.predictor
        _save(path, parts.state_dict(), model.backbone, "backbone", round)


def _save(path: Path, state: Mapping[str, Any], backbone: Any, prefix: str | None, round: int) -> None:
    metadata = {"round": str(round)}
    if prefix is not None:
        metadata["backbone"] = f"{prefix}."
        if offers(backbone, Rebuilds):
            metadata["architecture"] = json.dumps(backbone.architecture)
    # Copies, because safetensors refuses tied and channels-last tensors.
    tensors = {
        name: value.clone(memory_format=torch.contiguous_format)
        for name, value in state.items()
        if isinstance(value, Tensor)
    }
    write_atomic(path, weights_file(tensors, metadata))
