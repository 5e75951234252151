"""Rebuilding an encoder that a run saved, from its file alone."""

import json
from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from torch import Tensor, nn

from flight.core import ClientRule, code, seeding
from flight.core.describe import content_hash
from flight.errors import SetupError
from flight.models.backbones import BACKBONES, Backbone
from flight.models.heads import mlp_head, rebuilt_head
from flight.runfolder import witness
from flight.runfolder.weights import read_saved

_IN_PYTHON = (
    "In Python, pass one that is built like it as `backbone`, or load the file into your own module with "
    "flight.tracking.load_weights."
)


class SavedEncoder(nn.Module):
    """The evaluated backbone in a weights file, frozen in evaluation mode, and on request its projector.

    Args:
        backbone: A module with an `architecture` to load, instead of the one that the file describes.

    Attributes:
        doubts: Warnings for whoever scores or exports it.
        trained: The names of the backbone's parameters that need a gradient as it is built.
    """

    def __init__(self, path: Path, round: int, *, projector: bool = False, backbone: Any = None) -> None:
        super().__init__()
        saved = read_saved(path, "Restore the file.")
        metadata = saved.metadata
        if "backbone" not in metadata:
            raise SetupError(
                f"{path} holds none of flight's image backbones, as its module has no `backbone`. "
                "Load it into your own module with flight.tracking.load_weights."
            )
        if metadata.get("round") != str(round):
            raise SetupError(
                f"{path} is from round {metadata.get('round')}, not {round}. Restore the run's own file."
            )
        own = saved.below(metadata["backbone"])
        head = saved.below(metadata["backbone"].removesuffix("backbone.") + "projector.").state
        if projector and not head:
            raise SetupError(f"{path} holds no projector. Use layer=backbone.")
        with seeding.seeded(0):  # building draws initial weights, which must not move the caller's generator
            self.backbone = (
                rebuild(json.loads(metadata.get("architecture", "{}"))) if backbone is None else backbone
            )
            self.projector = _projector(head, metadata.get("projector")) if projector else nn.Identity()
        try:
            # The other buffers of flight's backbones follow from the architecture, which an export goes by.
            own._replace(buffers=own.buffers if is_own(self.backbone) else {}).load_into(self.backbone)
            self.projector.load_state_dict(head if projector else {})
        except (RuntimeError, AttributeError) as error:
            raise SetupError(f"The tensors in {path} do not fit its architecture: {error}") from error
        self.trained = [name for name, value in self.backbone.named_parameters() if value.requires_grad]
        self.requires_grad_(False).eval()
        if not witness.agrees(self.backbone, metadata):
            cause = "has been edited since the run" if is_own(self.backbone) else "is a subclass of flight's"
            raise SetupError(
                f"The backbone in {path} {cause}, or was changed, so one rebuilt from the file "
                f"gives other features. {_IN_PYTHON}"
            )
        self.doubts = []
        if witness.ENCODES_OTHERWISE in metadata:
            self.doubts.append(
                "the run's module does more than call its backbone, in `encode` or in a batch-transfer hook. "
                "This is the backbone alone, so its features may not be those that the run scored."
            )

    def encode(self, images: Tensor) -> Tensor:
        return self.projector(self.backbone(images))

    def fingerprint(self) -> str:
        return content_hash(json.dumps(self.backbone.architecture), *self.state_dict().values())


def is_own(backbone: Any) -> bool:
    """Whether a rebuilt backbone is the user's code."""
    return "_target_" in backbone.architecture


def rebuild(architecture: Mapping[str, Any]) -> Any:
    """An untrained backbone: flight's from its arguments, or the user's from its `_target_`."""
    path = architecture.get("_target_")
    if not path and ("_target_" in architecture or architecture.get("name") not in BACKBONES):
        raise SetupError(
            f"The run has none of flight's image backbones, so it cannot be rebuilt. {_IN_PYTHON}"
        )
    try:
        backbone = stored_target(path)(**architecture["arguments"]) if path else Backbone(**architecture)
    except TypeError as error:
        raise SetupError(
            f"{path or 'Backbone'} does not take the run's arguments ({error}). {_IN_PYTHON}"
        ) from error
    if path:
        vars(backbone)["architecture"] = dict(architecture)
    return backbone


def stored_target(path: str) -> Any:
    """What a run folder names as a `_target_`. It may be anybody's, so it cannot have just any function called."""
    try:
        found = resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise SetupError(
            f"The run was built with {path}, which cannot be imported ({error}). "
            "Give the --config-dir with which it was trained, or in Python `config_dirs`."
        ) from error
    is_part = isinstance(found, type) and issubclass(found, nn.Module | ClientRule)
    is_code = isinstance(found, type) or hasattr(found, "__globals__")
    if not is_part and (not is_code or code.is_library(code.package_of(found))):
        raise SetupError(
            f"{path} is neither a subclass of torch.nn.Module nor your own code, so flight does not call it to "
            "rebuild a stored run. Wrap it in a class of yours."
        )
    return found


def _projector(tensors: dict[str, Tensor], kinds: str | None) -> nn.Module:
    if kinds:  # older files do not name the layers
        return rebuilt_head(kinds.split(), tensors)
    if "weight" in tensors:
        outputs, inputs = tensors["weight"].shape
        return nn.Linear(inputs, outputs)
    if not {"0.weight", "3.weight"} <= tensors.keys():
        raise SetupError("The saved projector is not one of flight's. Use layer=backbone.")
    hidden, inputs = tensors["0.weight"].shape
    return mlp_head(inputs, hidden, len(tensors["3.weight"]))
