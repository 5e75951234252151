"""Weights as safetensors files that say which backbone they hold."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from flight.core.codec import weights_file
from flight.core.contracts import HasBackbone, Rebuilds, offers
from flight.files import write_atomic


def save_model(path: Path, model: nn.Module, round: int) -> None:
    """The module's `state_dict`."""
    backbone = model.backbone if offers(model, HasBackbone) else None
    prefix = next((name for name, module in model.named_modules() if module is backbone), None)
    save_tensors(path, model.state_dict(), backbone, prefix, round)


def save_tensors(path: Path, state: Mapping[str, Any], backbone: Any, prefix: str | None, round: int) -> None:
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
