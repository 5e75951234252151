"""One module's scores on one set of data."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from lightning import LightningModule
from torch import Tensor
from torch.nn import functional as F

from flight.core import Visit
from flight.core.batches import inputs_and_labels, place, transferred
from flight.core.contracts import Classifies, Encodes, offers, traits
from flight.core.flavours import has_own
from flight.core.loaders import scored_batches
from flight.errors import SetupError
from flight.evaluation.features import BATCH, extract, reading
from flight.evaluation.knn import Places, Voting, knn_predictions, outvoted
from flight.evaluation.predictions import Counts, Predictions
from flight.evaluation.sets import Sets
from flight.evaluation.steps import by_step
from flight.metrics import VOTERS


class Marks(TypedDict):
    scores: dict[str, float]  # by name, without a prefix
    counts: Counts | None


class Scored(Marks):
    sites: dict[str, Marks]
    task: str | None
    directions: dict[str, int]  # of those scores that declare one
    doubt: str | None  # a warning, which the server gives


@dataclass
class Scorer:
    """Scores by what a module's own step logs, or else by the logits of `forward`.

    Beside a step, `forward` may mean anything, so it is used only if the module declares `classes`.
    An encoder that has neither is scored by kNN, with the `bank` or else with the visit's data as the bank.
    """

    prefix: str
    voting: Voting
    bank: Any = None
    precision: str = "32-true"

    def check(self, model: LightningModule) -> None:
        has_bank = self.prefix != "test" or self.bank is not None
        if self.by_knn(model) and not (has_bank and offers(model, Encodes)):
            raise SetupError(
                f"{type(model).__name__} cannot be scored as {self.prefix}/...: it needs a `forward` that gives "
                "logits, or a `test_step` that logs. For an encoder, give knn_data."
            )

    def stage(self, model: LightningModule) -> str | None:
        """Whose step scores the module: "validation" or "test"."""
        stages = ("validation", "test") if self.prefix == "val" else ("test", "validation")
        return next((stage for stage in stages if has_own(model, f"{stage}_step")), None)

    def by_knn(self, model: LightningModule) -> bool:
        return not self.stage(model) and not _classifies(model)

    def __call__(
        self, model: Any, sets: Sets, visit: Visit, sites: Collection[str], own: Sequence[Places | None]
    ) -> Scored:
        """The scores of the whole, and of those `sites`. A step gives none by site: it must run on each afresh."""
        parts, stage, doubt = [place(part, visit.device) for part in sets.parts], self.stage(model), None
        logged, directions = (
            by_step(model, parts, self.prefix, stage, visit, self.precision) if stage else ({}, {})
        )
        found, scores, counts = None, dict[str, float](), None
        if "top1" not in logged and _classifies(model) and (not stage or offers(model, Classifies)):
            found = _by_logits(model, parts, visit.device)
        elif self.by_knn(model):
            found, doubt = self._by_neighbours(model, parts, visit, own)
        if found:
            scores, counts = (whole := Predictions.joined(found)).scored()
            if whole.chances is None:
                doubt = "There are too many examples and classes for balanced_accuracy, macro_f1 and auroc."
        if not scores and not logged:
            raise SetupError(
                f"{type(model).__name__} gave no {self.prefix} score. A classifier or an encoder needs (input, label) "
                "pairs with whole labels from 0; any other module needs a `test_step` that calls `self.log`."
            )
        if self.bank is not None and self.by_knn(model):
            scores[VOTERS] = min(self.voting.k, len(self.bank))
        by_site: dict[str, Marks] = {}
        for name in sites if found and not stage else ():
            part, rows = sets.rows[name]
            own_scores, own_counts = found[part][rows].scored()  # type: ignore[index]
            by_site[name] = {"scores": own_scores, "counts": own_counts}
        return {
            "scores": scores | logged,
            "counts": counts,
            "sites": by_site,
            "task": traits(model).task_name,
            "directions": directions,
            "doubt": doubt,
        }

    def _by_neighbours(
        self, model: Any, parts: Sequence[Any], visit: Visit, own: Sequence[Places | None]
    ) -> tuple[list[Predictions] | None, str | None]:
        voting, held = self.voting, visit.data if self.bank is None else self.bank
        *asked, (bank, labels) = (extract(model, part, visit.device, voting.layer) for part in (*parts, held))
        truths = [truth for _, truth in asked if truth is not None and truth.min() >= 0]
        if labels is None or labels.min() < 0 or len(truths) < len(asked):
            return None, None
        found = [
            knn_predictions(queries, truth, bank, labels, voting.k, voting.temperature, places)
            for (queries, _), truth, places in zip(asked, truths, own, strict=True)
        ]
        return found, outvoted(torch.cat(truths), labels, voting.k)


def _classifies(model: LightningModule) -> bool:
    return has_own(model, "forward") and traits(model).uses_labels


def _by_logits(model: Any, parts: Sequence[Any], device: torch.device) -> list[Predictions] | None:
    """None, if the module turns out not to be a classifier of these data."""
    found, examples = [], sum(map(len, parts))
    for part in parts:
        batches = []
        for batch, _ in scored_batches(part, BATCH):
            with reading(part, model):
                inputs, labels = inputs_and_labels(transferred(model, batch, device))
            if (
                isinstance(inputs, Mapping)
                or labels is None
                or labels.ndim != 1
                or labels.is_floating_point()
            ):
                return None
            logits = model(inputs)
            if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
                return None
            losses = F.cross_entropy(logits.float(), labels.long(), reduction="none")
            batches.append(Predictions.of_logits(logits, labels.long(), examples, losses))
        found.append(Predictions.joined(batches))
    return found
