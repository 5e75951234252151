"""Weights as safetensors files that hold all of a module's state and say which backbone they hold.

A file's tensors are those of `state_dict`, so that torch loads them. The rest of the state, which is extra
state other than a tensor and the buffers that `state_dict` leaves out, is encoded in the metadata.
"""

import base64
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from flight.core.codec import decode, encode, weights_file
from flight.core.contracts import HasBackbone, Rebuilds, offers
from flight.core.rule import ADDED
from flight.errors import SetupError
from flight.files import write_atomic
from flight.runfolder import witness

REST = "flight.rest"
_MOST_IN_METADATA = 2**25  # safetensors limits its header, so a longer rest is stored as a tensor of bytes


def save_model(path: Path, model: nn.Module, round: int, parts: nn.Module | None = None) -> None:
    """The whole state of a module, or of `parts`, which holds some of its submodules."""
    saved = model if parts is None else parts
    backbone = model.backbone if offers(model, HasBackbone) else None
    prefix = next((name for name, module in saved.named_modules() if module is backbone), None)
    metadata = {"round": str(round)}
    if prefix is not None:
        metadata["backbone"] = f"{prefix}."
        projector = dict(saved.named_modules()).get(prefix.removesuffix("backbone") + "projector")
        if type(projector) is nn.Sequential:
            metadata["projector"] = " ".join(type(layer).__name__ for layer in projector)
        if offers(backbone, Rebuilds):
            metadata["architecture"] = json.dumps(backbone.architecture)
            metadata |= witness.testimony(model, backbone)
    state = saved.state_dict()
    # Copies, because safetensors refuses tied and channels-last tensors.
    tensors = {
        name: value.detach().clone(memory_format=torch.contiguous_format)
        for name, value in state.items()
        if isinstance(value, Tensor)
    }
    rest = {
        "extra": {name: value for name, value in state.items() if name not in tensors},
        "buffers": {
            name: buffer.to_dense()
            for name, buffer in saved.named_buffers(remove_duplicate=False)
            if name not in state
        },
    }
    if any(rest.values()):
        if len(content := encode(rest)) <= _MOST_IN_METADATA:
            metadata[REST] = base64.b64encode(content).decode()
        else:
            tensors[REST] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    write_atomic(path, weights_file(tensors, metadata))


def load_weights(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Give a module all the state that a run saved: its `state_dict`, extra state, and every buffer.

    Args:
        model: A module built like the run's. For a file in `encoders/`, a ModuleDict of the parts that it holds.
        path: `model.safetensors`, or a file in `clients/` or `encoders/`.
    """
    saved = read_saved(Path(path).expanduser())
    try:
        saved.load_into(model)
    except (RuntimeError, AttributeError) as error:
        raise SetupError(
            f"{path} does not fit this {type(model).__name__}. Build the module as the run did. {error}"
        ) from error


class Saved(NamedTuple):
    """What a weights file holds: a `state_dict`, and the buffers that it leaves out."""

    state: dict[str, Any]
    buffers: dict[str, Tensor]
    metadata: dict[str, str]

    def below(self, prefix: str) -> "Saved":
        """That of the submodule whose names begin with `prefix`."""
        state, buffers = (
            {name.removeprefix(prefix): value for name, value in part.items() if name.startswith(prefix)}
            for part in (self.state, self.buffers)
        )
        return Saved(state, buffers, self.metadata)

    def load_into(self, model: nn.Module) -> None:
        state = model.state_dict()  # for the layers' versions, which it keeps and some layers demand
        state.clear()
        unwanted = () if hasattr(model, ADDED) else (f"{ADDED}.",)
        state.update({name: value for name, value in self.state.items() if not name.startswith(unwanted)})
        model.load_state_dict(state)
        for name, value in self.buffers.items():
            owner, _, own = name.rpartition(".")
            if (old := model.get_buffer(name)) is not None:
                value = value.to(old.device)
                value = value if old.layout == torch.strided else value.to_sparse(layout=old.layout)
            setattr(model.get_submodule(owner), own, value)


def read_saved(path: Path, remedy: str = "Name a weights file of a run.") -> Saved:
    with _opened(path, remedy) as file:
        tensors, metadata = {key: file.get_tensor(key) for key in file.offset_keys()}, file.metadata() or {}
    rest: dict[str, Any] = {"extra": {}, "buffers": {}}
    if REST in tensors or REST in metadata:
        rest = decode(
            tensors.pop(REST).numpy().tobytes() if REST in tensors else base64.b64decode(metadata[REST])
        )
    return Saved(tensors | rest["extra"], rest["buffers"], metadata)


def read_metadata(path: Path) -> dict[str, str]:
    with _opened(path, "Restore the file.") as file:
        return file.metadata() or {}


@contextmanager
def _opened(path: Path, remedy: str) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise SetupError(f"Cannot read {path}: {error}. {remedy}") from error
