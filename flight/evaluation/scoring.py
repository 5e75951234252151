"""One module's scores on one data set."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torch.nn import functional as F
from torchmetrics.functional.classification import multiclass_stat_scores

from flight.core import Visit
from flight.core.batches import in_order, inputs_and_labels, place, transferred
from flight.core.contracts import Classifies, Encodes, offers, traits
from flight.core.recorder import Recorder
from flight.core.rule import overrides
from flight.errors import SetupError
from flight.evaluation.features import BATCH, extract
from flight.evaluation.knn import knn_accuracy


def check_scorable(model: LightningModule, prefix: str) -> None:
    if not (_stage(model, prefix) or _classifies(model) or (prefix == "val" and offers(model, Encodes))):
        raise SetupError(
            f"{type(model).__name__} cannot be scored as {prefix}/...: it needs a `forward` that gives logits, or a "
            "`test_step` that logs. For an encoder, give knn_data instead."
        )


def score(model: Any, data: Any, prefix: str, visit: Visit) -> dict[str, float]:
    """What the module's own step logs, or else `top1` and `loss` from the logits of `forward`.

    Beside a step, `forward` may mean anything, so it is used only if the module declares `classes`.
    An encoder that has neither is scored by kNN, with the client's training data as the bank.
    """
    data, stage = place(data, visit.device), _stage(model, prefix)
    scores = _by_step(model, data, prefix, stage, visit) if stage else {}
    if f"{prefix}/top1" not in scores and _classifies(model) and (not stage or offers(model, Classifies)):
        scores = {**_by_logits(model, data, prefix, visit.device), **scores}
    if not scores and not stage and not _classifies(model):
        (queries, truth), (bank, labels) = (extract(model, part, visit.device) for part in (data, visit.data))
        if truth is not None and labels is not None and min(truth.min(), labels.min()) >= 0:
            scores = {f"{prefix}/top1": knn_accuracy(queries, truth, bank, labels, k=200, temperature=0.1)}
    if not scores:
        raise SetupError(
            f"{type(model).__name__} gave no {prefix} score. A classifier or an encoder needs (input, label) pairs "
            "with whole labels from 0; any other module needs a `test_step` that calls `self.log`."
        )
    return scores


def _stage(model: LightningModule, prefix: str) -> str | None:
    stages = ("validation", "test") if prefix == "val" else ("test", "validation")
    return next((stage for stage in stages if overrides(model, LightningModule, f"{stage}_step")), None)


def _classifies(model: LightningModule) -> bool:
    return overrides(model, LightningModule, "forward") and traits(model).uses_labels


def _by_step(model: Any, data: Any, prefix: str, stage: str, visit: Visit) -> dict[str, float]:
    recorder = Recorder(prefix)

    def log(name: str, *args: Any, **options: Any) -> None:
        for known in ("test/", "test_", "val/", "val_"):
            name = name.removeprefix(known)
        recorder.log(name, *args, **options)

    vars(model)["log"] = log
    getattr(model, f"on_{stage}_epoch_start")()
    for index, (batch, size) in enumerate(in_order(data, max(visit.local.batch_size, 32), visit.device)):
        recorder.batch_size = size
        getattr(model, f"{stage}_step")(transferred(model, batch, visit.device), index)
    getattr(model, f"on_{stage}_epoch_end")()
    recorder.end_epoch()
    return recorder.results()


def _by_logits(model: Any, data: Any, prefix: str, device: torch.device) -> dict[str, float]:
    """Nothing, if the module turns out not to be a classifier of these data."""
    losses, predicted, truth = [], [], []
    for batch, _ in in_order(data, BATCH, device):
        inputs, labels = inputs_and_labels(transferred(model, batch, device))
        if isinstance(inputs, Mapping) or labels is None or labels.ndim != 1 or labels.is_floating_point():
            return {}
        logits = model(inputs)
        if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
            return {}
        losses.append(F.cross_entropy(logits.float(), labels.long(), reduction="none"))
        predicted.append(logits.argmax(dim=1))
        truth.append(labels.long())
    right, *_, total = multiclass_stat_scores(
        torch.cat(predicted).cpu(), torch.cat(truth).cpu(), logits.shape[1], average="micro"
    ).tolist()
    return {
        f"{prefix}/top1": 100 * right / total,
        f"{prefix}/loss": float(torch.cat(losses).cpu().double().mean()),
    }
