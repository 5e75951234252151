"""Evidence that a backbone which is rebuilt from a file computes what the saved one did.

A subclass, a replaced layer or a changed buffer leaves `architecture` as it was. So the file also holds the
features of one fixed image, which the rebuilt backbone must give again.
"""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flight.core import seeding
from flight.core.contracts import Encodes, offers
from flight.core.copying import copy_module
from flight.core.flavours import has_own, is_a

FEATURES = "features"
ENCODES_OTHERWISE = "encodes_otherwise"
_TOLERANCE = 1e-3  # of the largest feature; processors round differently


def testimony(model: nn.Module, backbone: Any) -> dict[str, str]:
    """The metadata for a module whose backbone has an `architecture`."""
    if not {"channels", "size"} <= backbone.architecture.keys():
        return {}
    if model.training:
        model = copy_module(model)
        model.eval()
        backbone = model.backbone
    features = _features(backbone, backbone)
    hooks = ("on_before_batch_transfer", "on_after_batch_transfer")
    prepares = is_a(model, "LightningModule") and any(has_own(model, hook) for hook in hooks)
    differs = offers(model, Encodes) and not _close(_features(model.encode, backbone), features)
    return {FEATURES: json.dumps(features.tolist())} | (
        {ENCODES_OTHERWISE: "true"} if prepares or differs else {}
    )


def agrees(backbone: Any, metadata: Mapping[str, str]) -> bool:
    """Whether a backbone in evaluation mode gives the saved features. An older file has none to dispute it."""
    return FEATURES not in metadata or _close(
        _features(backbone, backbone), torch.tensor(json.loads(metadata[FEATURES]))
    )


def _features(network: Any, backbone: Any) -> Tensor:
    """Nothing, if the network does not take such an image, as the rebuilt one would."""
    channels, size = (backbone.architecture[key] for key in ("channels", "size"))
    image = (torch.arange(channels * size * size) * 37 % 256 / 255).view(1, channels, size, size)
    try:
        with torch.no_grad(), seeding.seeded(0):
            return network(image.to(next(backbone.parameters()))).flatten().float().cpu()
    except Exception:  # a user's network may object in any way, which must not cost the run its weights
        return torch.empty(0)


def _close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape or not len(found):
        return found.shape == expected.shape
    slack = _TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().max()) + 1e-6
    return torch.allclose(found, expected, rtol=0, atol=slack, equal_nan=True)
