"""A classifier's answers on labelled examples, and the scores that follow from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor
from torchmetrics.functional.classification import multiclass_auroc, multiclass_confusion_matrix

MOST_CHANCES = 2**27  # that are held in memory, one for each example and class
_FEW = 512  # examples, up to which comparing all pairs takes far less time than drawing ROC curves


class Counts(TypedDict):
    """A confusion matrix among the `labels` that occur, with a row for each true class."""

    labels: Tensor
    matrix: Tensor
    classes: Tensor  # all that the classifier can name


@dataclass(frozen=True)
class Predictions:
    """All on the CPU, with a row for each example.

    Attributes:
        classes: The labels that the classifier can name, ascending.
        chances: (examples, classes), or None if they would be too many. There is then only accuracy and loss.
        finite: Whether the classifier's output for the example was a number.
    """

    truth: Tensor
    predicted: Tensor
    classes: Tensor
    chances: Tensor | None
    finite: Tensor
    losses: Tensor | None = None

    @classmethod
    def of_logits(
        cls, logits: Tensor, truth: Tensor, examples: int, losses: Tensor | None = None
    ) -> "Predictions":
        """For some or all of a set of so many `examples`."""
        logits, width = logits.detach().cpu(), logits.shape[1]
        chances = logits.double().softmax(dim=1) if fits_memory(examples, width) else None
        finite = logits.amax(dim=1).isfinite()  # minus infinity may rule some classes out
        losses = None if losses is None else losses.cpu()
        return cls(truth.cpu(), logits.argmax(dim=1), torch.arange(width), chances, finite, losses)

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        if len(parts) == 1:
            return parts[0]
        whole: dict[str, Any] = {}
        for name in _BY_EXAMPLE:
            columns = [getattr(part, name) for part in parts]
            whole[name] = None if any(column is None for column in columns) else torch.cat(columns)
        return replace(parts[0], **whole)

    def __getitem__(self, rows: Tensor | slice) -> "Predictions":
        columns = {name: column[rows] for name in _BY_EXAMPLE if (column := getattr(self, name)) is not None}
        return replace(self, **columns)

    def scored(self) -> tuple[dict[str, float], Counts | None]:
        """The scores in percent and the loss, with the confusion matrix.

        Means over classes leave out those that no example has, and `auroc` needs two that some have.
        """
        scores, counts = {"top1": 100 * int((self.predicted == self.truth).sum()) / len(self.truth)}, None
        known = self if self.truth.min() >= 0 else self[self.truth >= 0]
        if self.chances is not None and len(known.truth):
            counts = known._counts()
            matrix = counts["matrix"].numpy()
            present = matrix.any(axis=1)
            right, asked, named = (n[present] for n in (matrix.diagonal(), matrix.sum(1), matrix.sum(0)))
            scores["balanced_accuracy"] = 100 * float((right / asked).mean())
            scores["macro_f1"] = 100 * float((2 * right / (asked + named)).mean())
            if len(asked) > 1:
                scores["auroc"] = 100 * known._auroc(counts["labels"].numpy()[present])
        if not self.finite.all():
            scores, counts = dict.fromkeys(scores, math.nan), None
        if self.losses is not None:
            scores["loss"] = float(self.losses.double().mean())
        return scores, counts

    def _counts(self) -> Counts:
        labels, (predicted, truth) = torch.stack([self.predicted, self.truth]).unique(return_inverse=True)
        matrix = multiclass_confusion_matrix(predicted, truth, len(labels), validate_args=False)
        return {"labels": labels, "matrix": matrix, "classes": self.classes}

    def _auroc(self, present: np.ndarray) -> float:
        """A class that the classifier cannot name has no chance with any example."""
        assert self.chances is not None
        classes, truth = self.classes.numpy(), present.searchsorted(self.truth.numpy())
        columns = classes.searchsorted(present).clip(max=len(classes) - 1)
        chances = self.chances.numpy()[:, columns] * (classes[columns] == present)
        if len(truth) <= _FEW:
            return _share_of_pairs(chances, truth)
        asked = torch.from_numpy(chances).nan_to_num_(), torch.from_numpy(truth)
        return float(multiclass_auroc(*asked, len(present), validate_args=False))


def _share_of_pairs(chances: np.ndarray, truth: np.ndarray) -> float:
    """The same area: how often an example of a class has a higher chance of it than one of another class."""
    rivals, sizes = chances.T[truth], np.bincount(truth)
    wins = (np.sign(rivals.diagonal()[:, None] - rivals) * (truth[:, None] != truth)).sum(axis=1)
    return float((np.bincount(truth, wins) / (sizes * (len(truth) - sizes))).mean() + 1) / 2


_BY_EXAMPLE = ("truth", "predicted", "chances", "finite", "losses")


def fits_memory(examples: int, classes: int) -> bool:
    """Whether the chances, and the confusion matrix, are small enough to be held."""
    return max(examples, classes) * classes <= MOST_CHANCES
