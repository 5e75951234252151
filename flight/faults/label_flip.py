"""Clients that train honestly on wrong labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flight.core import ClientRule, Round, Run, Visit, seeding
from flight.core.batches import in_order, inputs_and_labels
from flight.core.contracts import traits
from flight.errors import SetupError, check_count
from flight.faults.base import Fault

_MESSAGE = "label_flip_classes"


class LabelFlip(Fault):
    """A fault in which some clients train on wrong labels, with each label y replaced by `classes` − 1 − y.

    A batch must be (inputs, labels, ...), or a dict with the key "labels".

    Args:
        clients: The number of faulty clients, or a list of their ids. Given a number, the seed alone chooses them, so
            runs that differ in the fault or the aggregator have the same ones.
        classes: The number of classes. By default it is the attribute `classes` of the client's module.
    """

    def __init__(self, clients: int | Sequence[int] = 1, classes: int | None = None) -> None:
        super().__init__(clients)
        if classes is not None:
            check_count("byzantine.classes", classes, least=2)
        self.classes = classes

    def rules(self) -> Sequence[ClientRule]:
        return (FlipLabels(),)

    def setup(self, run: Run) -> None:
        super().setup(run)
        plan = run.plan
        self._classes: dict[int, int] = {}
        for client in sorted(self.faulty):
            self._classes[client] = self._classes_of(
                plan.model if plan.same_model else plan.new_model(client)
            )
            with seeding.seeded(0):  # a data set's transforms may be random
                highest = max(
                    int(_labels(batch).max()) for batch, _ in in_order(plan.data[client], 256, seeding.CPU)
                )
            if highest >= self._classes[client]:
                raise SetupError(
                    f"There is a label {highest}, but only {self._classes[client]} classes. Raise byzantine.classes."
                )

    def _classes_of(self, model: nn.Module) -> int:
        if not traits(model).uses_labels:
            raise SetupError(
                f"byzantine=label_flip would change nothing, because {type(model).__name__} reads no labels. "
                "Use model=supervised, or another fault."
            )
        own = traits(model).classes
        classes = self.classes or own
        if not isinstance(classes, int):
            raise SetupError(
                f"byzantine=label_flip needs the number of classes, and {type(model).__name__}.classes does "
                "not give it. Set byzantine.classes, or pass LabelFlip(classes=...)."
            )
        if isinstance(own, int) and classes > own:
            raise SetupError(
                f"byzantine.classes={classes} would flip to labels that {type(model).__name__}, with its {own} "
                f"classes, does not have. Use {own} or fewer, or leave it unset."
            )
        return classes

    def on_round_start(self, round: Round) -> None:
        super().on_round_start(round)
        for client in self.faulty.intersection(round.cohort):
            round.send(client, _MESSAGE, self._classes[client])


class FlipLabels(ClientRule):
    """Flips the labels in the visits that were told to."""

    fastest_loop = "graph"

    def on_batch(self, batch: Any, visit: Visit) -> Any:
        return _flipped(batch, visit.messages[_MESSAGE]) if _MESSAGE in visit.messages else batch


def _labels(batch: Any) -> Tensor:
    labels = batch.get("labels") if isinstance(batch, Mapping) else inputs_and_labels(batch)[1]
    if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.dtype == torch.bool:
        raise SetupError(
            "byzantine=label_flip needs whole-number labels, in batches of (inputs, labels) or under the key "
            "'labels'. Give the data that form, or use another fault."
        )
    return labels


def _flipped(batch: Any, classes: int) -> Any:
    labels = _labels(batch)
    flipped = torch.where(labels < 0, labels, classes - 1 - labels)
    if isinstance(batch, Mapping):
        return {**batch, "labels": flipped}
    parts = [batch[0], flipped, *batch[2:]]
    return batch._make(parts) if hasattr(batch, "_make") else type(batch)(parts)
