"""Scoring one encoder under one protocol."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flight.data import ImageSet
from flight.errors import RunError
from flight.evaluation.encoders import SavedEncoder
from flight.evaluation.features import extract
from flight.evaluation.finetune import finetune, logits_of
from flight.evaluation.knn import check_comparable, knn_predictions
from flight.evaluation.linear import linear_logits
from flight.evaluation.predictions import Counts, Predictions


def score(
    encoder: SavedEncoder,
    labelled: ImageSet,
    tested: ImageSet,
    protocol: str,
    options: Mapping[str, Any],
    seed: int,
    device: torch.device,
) -> tuple[dict[str, float], Counts | None]:
    """The scores in percent, and the confusion matrix. No protocol learns from the labels of `tested`."""
    encoder.to(device)
    if protocol == "finetune":
        model = finetune(encoder.backbone, labelled, **options, seed=seed, device=device)
        return Predictions.of_logits(logits_of(model, tested, device), tested.labels, len(tested)).scored()
    queries, bank = _features(encoder, tested, device), _features(encoder, labelled, device)
    if protocol == "knn":
        check_comparable(queries, bank)
        return knn_predictions(
            queries, tested.labels, bank, labelled.labels, options["k"], options["temperature"]
        ).scored()
    classes, logits = linear_logits(queries, bank, labelled.labels, **options, seed=seed)
    found = Predictions.of_logits(logits, tested.labels, len(tested))
    return replace(found, classes=classes.cpu(), predicted=classes.cpu()[found.predicted]).scored()


@torch.no_grad()
def _features(encoder: SavedEncoder, images: ImageSet, device: torch.device) -> Tensor:
    features = extract(encoder, images, device)[0]
    if not features.isfinite().all():
        raise RunError("The encoder's features are not finite, so it has no score. Its training diverged.")
    return features
