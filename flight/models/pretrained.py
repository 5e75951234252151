"""Starting a backbone from given weights, and keeping it as it is."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from flight.core.outline import content_hash
from flight.errors import SetupError

_WRAPPERS = ("state_dict", "model_state_dict", "model")  # under which training scripts save the weights


def read_weights(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A file's tensors, read without running any code, and their preprocessing if `flight export` wrote it."""
    place = Path(path).expanduser()
    metadata: dict[str, str] = {}
    if not place.is_file():
        raise SetupError(
            f"backbone.weights: {path} is not a file. Check the path; for a run's folder, use init=RUN."
        )
    try:
        if place.suffix.lower() == ".safetensors":
            with safe_open(place, "pt") as file:
                state = {name: file.get_tensor(name) for name in file.offset_keys()}
                metadata = file.metadata() or {}
        else:
            state = torch.load(place, map_location="cpu", weights_only=True)
    except Exception as error:  # the readers raise many kinds
        raise SetupError(
            f"backbone.weights: {path} cannot be read as plain tensors ({type(error).__name__}). Name a whole "
            ".safetensors file, or one that torch.save(model.state_dict(), ...) wrote."
        ) from error
    if {"round", "backbone"} <= metadata.keys():
        raise SetupError(
            f"backbone.weights: {path} belongs to a run. Give the run's folder as init=RUN instead."
        )
    if isinstance(state, Mapping):
        state = next((state[key] for key in _WRAPPERS if isinstance(state.get(key), Mapping)), state)
    if not (
        isinstance(state, Mapping) and state and all(isinstance(value, Tensor) for value in state.values())
    ):
        raise SetupError(f"backbone.weights: {path} holds no state_dict. Save model.state_dict() alone.")
    # DistributedDataParallel and torch.compile put these before each name.
    state = {
        str(name).removeprefix("module.").removeprefix("_orig_mod."): value for name, value in state.items()
    }
    return state, json.loads(metadata["preprocessing"]) if "origin" in metadata else {}


def check_norm(path: str | os.PathLike[str], norm: str | None) -> None:
    """Refuse weights that were exported under another `backbone.norm`, since they may fit and compute otherwise."""
    place, theirs = Path(path).expanduser(), norm
    with suppress(OSError, ValueError, LookupError, TypeError):  # then `flight export` did not write it
        if place.suffix.lower() == ".safetensors":
            with safe_open(place, "pt") as file:
                described = {key: json.loads(file.metadata()[key]) for key in ("origin", "architecture")}
        else:
            described = json.loads(place.with_suffix(".json").read_bytes())
        if "origin" in described:
            theirs = dict(described["architecture"]).get("norm")
    if theirs != norm:
        raise SetupError(
            f"backbone.weights={path} was trained with backbone.norm={theirs or 'batch'}. Set that too."
        )


def misfit(network: nn.Module, state: Mapping[str, Tensor], heads: Sequence[str] = ()) -> str:
    """Why these are not the network's weights, or nothing. Further tensors are allowed below `heads` alone."""
    own = network.state_dict()
    for name, value in own.items():
        if name not in state and not name.endswith("num_batches_tracked"):
            return f"{name} is missing (the names there begin with {next(iter(state), 'nothing')})"
        if name in state and isinstance(value, Tensor) and state[name].shape != value.shape:
            return f"{name} has shape {tuple(state[name].shape)} instead of {tuple(value.shape)}"
    extra = [name for name in state if name not in own and name.partition(".")[0] not in heads]
    return f"the network has no place for {extra[0]}" if extra else ""


def load_whole(
    network: nn.Module, state: Mapping[str, Tensor], label: str, heads: Sequence[str] = ()
) -> None:
    """Give the network all its weights, or refuse. `label` says where they come from."""
    if reason := misfit(network, state, heads):
        raise SetupError(
            f"{label} does not fit this backbone: {reason}. Use the backbone that it was made for."
        )
    own = network.state_dict()  # which also holds the layers' versions, as some of them demand
    own.update({name: state[name] for name in own.keys() & state.keys()})
    network.load_state_dict(own)


def state_hash(state: Mapping[str, Tensor]) -> str:
    """The same for the same tensors, whatever file they came in."""
    return content_hash(*(part for name in sorted(state) for part in (name, state[name])))


def frozen(backbone: nn.Module) -> nn.Module:
    """Keep its weights and its BatchNorm statistics, and switch its dropout off."""
    vars(backbone)["_frozen"] = True
    return backbone.requires_grad_(False).eval()
