"""Scoring one encoder under one protocol."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from flight.data import ImageSet
from flight.errors import RunError
from flight.evaluation.encoders import SavedEncoder
from flight.evaluation.features import extract
from flight.evaluation.finetune import classify, finetune
from flight.evaluation.knn import knn_predict
from flight.evaluation.linear import linear_predict


def score(
    encoder: SavedEncoder,
    labelled: ImageSet,
    tested: ImageSet,
    protocol: str,
    options: Mapping[str, Any],
    seed: int,
    device: torch.device,
) -> float:
    """Top-1 accuracy in percent. No protocol sees the labels of `tested`."""
    encoder.to(device)
    if protocol == "finetune":
        predicted = classify(
            finetune(encoder.backbone, labelled, **options, seed=seed, device=device), tested, device
        )
    else:
        queries, bank = _features(encoder, tested, device), _features(encoder, labelled, device)
        if protocol == "knn":
            predicted = knn_predict(queries, bank, labelled.labels, options["k"], options["temperature"])
        else:
            predicted = linear_predict(queries, bank, labelled.labels, **options, seed=seed)
    return 100 * int((predicted.cpu() == tested.labels).sum()) / len(tested)


@torch.no_grad()
def _features(encoder: SavedEncoder, images: ImageSet, device: torch.device) -> Tensor:
    features = extract(encoder, images, device)[0]
    if not features.isfinite().all():
        raise RunError("The encoder's features are not finite, so it has no score. Its training diverged.")
    return features
