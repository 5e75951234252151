"""The model and the data of a run, as the settings describe them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from lightning import LightningModule

from flight.data import Partition
from flight.evaluation.leaks import duplicates_told


@dataclass
class Clients:
    """`model` to `knn`, and `unseen` to `class_names`, are Federation's arguments.

    Attributes:
        source: A fingerprint of the data before any split, the same for every seed.
        report: Lines for the user about what was found.
        record: The same facts for partition.json.
        partition: The partition of one labelled source, from which the picture is drawn.
        site_test: The images of `test` by site, if they have sites.
    """

    model: LightningModule | Callable[[int], LightningModule]
    train: Sequence[Any]
    test: Any = None
    client_test: Sequence[Any] | None = None
    validation: Sequence[Any] | None = None
    knn: tuple[Any, Any] | None = None
    source: str | None = None
    report: list[str] = field(default_factory=list)
    record: dict[str, Any] = field(default_factory=dict)
    partition: Partition | None = None
    site_test: dict[str | None, Any] | None = None
    unseen: dict[str, tuple[Any, Any]] | None = None
    names: list[str] | None = None
    class_names: list[Any] | None = None

    def reported(self) -> AbstractContextManager[None]:
        """For after `report` was shown: within it, a run does not warn of the same again."""
        return duplicates_told() if self.record.get("data", {}).get("duplicates") else nullcontext()
