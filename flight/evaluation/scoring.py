"""One module's scores on one data set."""

import math
from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from lightning import LightningModule
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.functional.classification import multiclass_stat_scores

from flight.core import Visit
from flight.core.batches import in_order, inputs_and_labels, place, transferred
from flight.core.contracts import Classifies, Encodes, offers, traits
from flight.core.logits import decisive
from flight.core.rule import overrides
from flight.errors import SetupError
from flight.evaluation.features import BATCH, extract
from flight.evaluation.knn import Places, Voting, knn_accuracy, outvoted
from flight.evaluation.steps import by_step


class Scored(TypedDict):
    task: str | None
    scores: dict[str, float]
    directions: dict[str, int]  # of those scores that declare one
    doubt: str | None  # a warning, which the server gives


def check_scorable(model: LightningModule, prefix: str) -> None:
    if not (_stage(model, prefix) or _classifies(model) or (prefix == "val" and offers(model, Encodes))):
        raise SetupError(
            f"{type(model).__name__} cannot be scored as {prefix}/...: it needs a `forward` that gives logits, or a "
            "`test_step` that logs. For an encoder, give knn_data instead."
        )


def scored_by_knn(model: LightningModule, prefix: str) -> bool:
    return not _stage(model, prefix) and not _classifies(model)


def score(model: Any, data: Any, prefix: str, visit: Visit, voting: Voting, own: Places | None) -> Scored:
    """What the module's own step logs, or else `top1` and `loss` from the logits of `forward`.

    Beside a step, `forward` may mean anything, so it is used only if the module declares `classes`.
    An encoder that has neither is scored by kNN, with the client's training data as the bank.
    """
    data, stage, doubt = place(data, visit.device), _stage(model, prefix), None
    scores, directions = by_step(model, data, prefix, stage, visit) if stage else ({}, {})
    if f"{prefix}/top1" not in scores and _classifies(model) and (not stage or offers(model, Classifies)):
        scores = {**_by_logits(model, data, prefix, visit.device), **scores}
    if scored_by_knn(model, prefix):
        (queries, truth), (bank, labels) = (
            extract(model, part, visit.device, voting.layer) for part in (data, visit.data)
        )
        if truth is not None and labels is not None and min(truth.min(), labels.min()) >= 0:
            top1 = knn_accuracy(queries, truth, bank, labels, voting.k, voting.temperature, own)
            scores, doubt = {f"{prefix}/top1": top1}, outvoted(truth, labels, voting.k)
    if not scores:
        raise SetupError(
            f"{type(model).__name__} gave no {prefix} score. A classifier or an encoder needs (input, label) pairs "
            "with whole labels from 0; any other module needs a `test_step` that calls `self.log`."
        )
    return {"task": traits(model).task_name, "scores": scores, "directions": directions, "doubt": doubt}


def _stage(model: LightningModule, prefix: str) -> str | None:
    stages = ("validation", "test") if prefix == "val" else ("test", "validation")
    return next((stage for stage in stages if overrides(model, LightningModule, f"{stage}_step")), None)


def _classifies(model: LightningModule) -> bool:
    return overrides(model, LightningModule, "forward") and traits(model).uses_labels


def _by_logits(model: Any, data: Any, prefix: str, device: torch.device) -> dict[str, float]:
    """Nothing, if the module turns out not to be a classifier of these data."""
    losses, predicted, truth, finite = [], [], [], True
    for batch, _ in in_order(data, BATCH, device):
        inputs, labels = inputs_and_labels(transferred(model, batch, device))
        if isinstance(inputs, Mapping) or labels is None or labels.ndim != 1 or labels.is_floating_point():
            return {}
        logits = model(inputs)
        if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
            return {}
        losses.append(F.cross_entropy(logits.float(), labels.long(), reduction="none"))
        finite = finite and decisive(logits)
        predicted.append(logits.argmax(dim=1))
        truth.append(labels.long())
    right, *_, total = multiclass_stat_scores(
        torch.cat(predicted).cpu(), torch.cat(truth).cpu(), logits.shape[1], average="micro"
    ).tolist()
    return {
        f"{prefix}/top1": 100 * right / total if finite else math.nan,
        f"{prefix}/loss": float(torch.cat(losses).cpu().double().mean()),
    }
