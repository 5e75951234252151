"""A module's features for a data set, and two measures of them that need no labels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from flight.core.batches import in_order, inputs_and_labels, place, transferred
from flight.core.contracts import Encodes, Projects, offers
from flight.core.loaders import batch_size_of, lend_hooks
from flight.errors import SetupError

BATCH = 256
LAYERS = ("backbone", "projector")


def check_encodes(model: Any, layer: str = "backbone") -> None:
    needed: dict[str, type] = {"encode": Encodes, **({"project": Projects} if layer == "projector" else {})}
    for method, contract in needed.items():
        if not offers(model, contract):
            raise SetupError(
                f"Scoring the {layer}'s features needs a method `{method}`, which {type(model).__name__} lacks. "
                "`encode` maps a batch to (batch, width), and `project` maps that on."
            )


@contextmanager
def reading(data: Any, model: Any) -> Iterator[None]:
    """Give the module the transfer hooks of this set's data module, if it has one, and of no other."""
    lend_hooks(data, model)
    yield
    lend_hooks(None, model)


def extract(
    model: Any,
    data: Any,
    device: torch.device,
    layer: str = "backbone",
    start: int = 0,
    stop: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Features and labels of the rows from `start` to `stop`. The caller sets evaluation mode and no_grad."""
    features, labels = [], []
    for batch, _ in in_order(place(data, device), batch_size_of(data, BATCH), device, start, stop):
        with reading(data, model):
            inputs, label = inputs_and_labels(transferred(model, batch, device))
        encoded = model.encode(inputs)
        features.append((model.project(encoded) if layer == "projector" else encoded).flatten(1))
        if label is not None:
            labels.append(label)
    return torch.cat(features), torch.cat(labels) if labels else None


def spread(features: Tensor) -> float:
    """The root mean square distance of the normalised features from their mean: 0 if collapsed, at most 1."""
    return float(F.normalize(features.cpu().double(), dim=1).var(dim=0, correction=0).sum().sqrt())


def effective_rank(features: Tensor) -> float:
    """exp of the entropy of the normalised features' singular values (Roy and Vetterli, 2007): 1 if collapsed."""
    unit = F.normalize(features.cpu().double(), dim=1)
    if not unit.isfinite().all():
        return float("nan")
    gram = unit.T @ unit if unit.shape[1] <= len(unit) else unit @ unit.T
    singular = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    return float(torch.special.entr(singular / singular.sum()).sum().exp()) if singular.any() else 0.0
