"""A classifier's answers on labelled examples, and the scores that follow from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

import torch
from torch import Tensor
from torchmetrics.functional.classification import multiclass_auroc, multiclass_confusion_matrix

MOST_CHANCES = 2**27  # that are held in memory, one for each example and class
_MOST_STEPS = (
    2**16
)  # comparisons, up to which drawing all ROC curves at once is faster than one after another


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
        logits, width = logits.cpu(), logits.shape[1]
        chances = logits.double().softmax(dim=1) if fits_memory(examples, width) else None
        finite = logits.amax(dim=1).isfinite()  # minus infinity may rule some classes out
        losses = None if losses is None else losses.cpu()
        return cls(truth.cpu(), logits.argmax(dim=1), torch.arange(width), chances, finite, losses)

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        if len(parts) == 1:
            return parts[0]
        columns = {name: [getattr(part, name) for part in parts] for name in _BY_EXAMPLE}
        whole = {name: torch.cat(each) for name, each in columns.items() if all(x is not None for x in each)}
        return cls(**{"chances": None, **whole}, classes=parts[0].classes)

    def __getitem__(self, rows: Tensor | slice) -> "Predictions":
        columns = {name: column[rows] for name in _BY_EXAMPLE if (column := getattr(self, name)) is not None}
        return Predictions(**{"chances": None, **columns}, classes=self.classes)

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
                scores["auroc"] = 100 * known._auroc()
        if not self.finite.all():
            scores, counts = dict.fromkeys(scores, math.nan), None
        if self.losses is not None:
            scores["loss"] = float(self.losses.double().mean())
        return scores, counts

    def _counts(self) -> Counts:
        labels, (predicted, truth) = torch.stack([self.predicted, self.truth]).unique(return_inverse=True)
        matrix = multiclass_confusion_matrix(predicted, truth, len(labels), validate_args=False)
        return {"labels": labels, "matrix": matrix, "classes": self.classes}

    def _auroc(self) -> float:
        assert self.chances is not None
        present, truth = self.truth.unique(return_inverse=True)
        columns = torch.searchsorted(self.classes, present).clamp_(max=len(self.classes) - 1)
        chances = self.chances[:, columns].nan_to_num_() * (self.classes[columns] == present)
        steps = None
        if len(truth) * chances.numel() <= _MOST_STEPS:  # on ranks, a threshold at each rank is exact
            steps = torch.arange(len(truth) + 1) / len(truth)
            chances = steps[(chances[:, None] > chances).sum(dim=1)]
        return float(multiclass_auroc(chances, truth, len(present), thresholds=steps, validate_args=False))


_BY_EXAMPLE = ("truth", "predicted", "chances", "finite", "losses")


def fits_memory(examples: int, classes: int) -> bool:
    """Whether the chances, and the confusion matrix, are small enough to be held."""
    return max(examples, classes) * classes <= MOST_CHANCES
