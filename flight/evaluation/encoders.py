"""Rebuilding an encoder that a run saved, from its file alone."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from flight.core import seeding
from flight.core.describe import content_hash
from flight.errors import SetupError
from flight.models.backbones import Backbone
from flight.models.heads import mlp_head
from flight.runfolder import witness


class SavedEncoder(nn.Module):
    """The evaluated backbone in a weights file, frozen in evaluation mode, and on request its projector.

    Attributes:
        doubts: Warnings for whoever scores or exports it.
    """

    def __init__(self, path: Path, round: int, *, projector: bool = False) -> None:
        super().__init__()
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if "architecture" not in metadata:
                    raise SetupError(
                        f"{path} holds none of flight's image backbones, so it cannot be rebuilt from the "
                        "file. Load it into your own module with flight.tracking.load_weights."
                    )
                prefix = metadata["backbone"]
                prefixes = [prefix, prefix.removesuffix("backbone.") + "projector."]
                own, head = (
                    {
                        key.removeprefix(start): file.get_tensor(key)
                        for key in file.offset_keys()
                        if key.startswith(start)
                    }
                    for start in prefixes
                )
        except (OSError, SafetensorError) as error:
            raise SetupError(f"Cannot read {path}: {error}. Restore the file.") from error
        if metadata.get("round") != str(round):
            raise SetupError(
                f"{path} is from round {metadata.get('round')}, not {round}. Restore the run's own file."
            )
        if projector and not head:
            raise SetupError(f"{path} holds no projector. Use layer=backbone.")
        with seeding.seeded(0):  # building draws initial weights, which must not move the caller's generator
            self.backbone = Backbone(**json.loads(metadata["architecture"]))
            self.projector = _projector(head) if projector else nn.Identity()
        try:
            self.backbone.load_state_dict(own)
            self.projector.load_state_dict(head if projector else {})
        except RuntimeError as error:
            raise SetupError(f"The tensors in {path} do not fit its architecture: {error}") from error
        self.requires_grad_(False).eval()
        if not witness.agrees(self.backbone, metadata):
            raise SetupError(
                f"The backbone in {path} is a subclass of flight's, or was changed, so one rebuilt from the file "
                "gives other features. Load it into your own module with flight.tracking.load_weights."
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


def _projector(tensors: dict[str, Tensor]) -> nn.Module:
    if "weight" in tensors:
        outputs, inputs = tensors["weight"].shape
        return nn.Linear(inputs, outputs)
    if not {"0.weight", "3.weight"} <= tensors.keys():
        raise SetupError("The saved projector is not one of flight's. Use layer=backbone.")
    hidden, inputs = tensors["0.weight"].shape
    return mlp_head(inputs, hidden, len(tensors["3.weight"]))
