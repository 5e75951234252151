"""Tells when a score is measured on examples that the clients train on."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch

from flight.core import Callback, Run, seeding
from flight.core.batches import fetcher, inputs_and_labels
from flight.core.contracts import HasBackbone, Rebuilds, offers
from flight.core.lineage import Lineage, lineages
from flight.data.overlap import content_keys, copied, pixel_shapes, places
from flight.data.pixels import UNKNOWN
from flight.runfolder.record import TRAINED_ON
from flight.runfolder.seen import write_seen


@contextmanager
def duplicates_told() -> Iterator[None]:
    """Count test images that the clients train on without a warning, as the data's report has named their files."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\d+ of the \d+ examples on which (test|knn)/\.\.\. is scored")
        yield


class LeakCheck(Callback):
    """Warns at start-up, counts such examples in the summary, and records what `flight evaluate` must avoid.

    The images of a run from which the model's backbone was loaded count as trained on.

    Args:
        trained: The clients' data.
        scored: The data sets behind each prefix of scores, such as "test".
        bank: The kNN bank, if "knn" is among them.
    """

    def __init__(self, trained: Sequence[Any], scored: Mapping[str, Sequence[Any]], bank: Any = None) -> None:
        self._trained, self._scored, self._bank = trained, scored, bank

    @cached_property
    def _keys(self) -> np.ndarray:
        return content_keys(self._trained)

    def setup(self, run: Run) -> None:
        if not self._scored:
            return
        trained, *located = places(self._trained, *self._scored.values())
        earlier = dict.fromkeys(lineages(run.plan.model).values())
        for (prefix, sets), own in zip(self._scored.items(), located, strict=True):
            keys = content_keys(sets)
            leaked = np.isin(own, trained) | copied(keys, self._keys)
            where = "the clients' training data"
            if prefix == "knn" and (voting := self._copied_in_bank(sets, keys) & ~leaked).any():
                where = f"{where} or the bank" if leaked.any() else "the bank"
                leaked |= voting
            if count := int(leaked.sum()):
                warnings.warn(
                    f"{count} of the {len(leaked)} examples on which {prefix}/... is scored are also in {where}, "
                    "which flatters the scores. Score on examples that are kept apart.",
                    stacklevel=2,
                )
            for lineage in earlier:
                leaked |= _seen_before(lineage, prefix, sets, keys)
            if leaked.any():
                run.summary.setdefault(TRAINED_ON, {})[prefix] = int(leaked.sum())

    def _copied_in_bank(self, queries: Sequence[Any], keys: np.ndarray) -> np.ndarray:
        """A query that is itself in the bank does not vote. A copy of it does."""
        asked, held = places(queries, [self._bank])
        return copied(keys, content_keys([self._bank])) & ~np.isin(asked, held)

    def on_fit_start(self, run: Run) -> None:
        model = run.plan.model
        if run.folder is None or not offers(model, HasBackbone):
            return
        # Images that the user has prepared in another way would not be known again in their files.
        form = model.backbone.architecture if offers(model.backbone, Rebuilds) else {}
        shapes = pixel_shapes(self._trained)
        if {"channels", "size"} <= form.keys():
            shapes.add((form["channels"], form["size"], form["size"]))
        plain = len(shapes) == 1 and None not in shapes
        earlier = lineages(model).values()
        known = plain and all({lineage.shape} == shapes for lineage in earlier)
        keys = [
            self._keys,
            *(lineage.keys for lineage in earlier),
            np.array([] if known else [UNKNOWN], np.uint64),
        ]
        write_seen(run.folder, np.concatenate(keys), None if "size" in form else _shape(self._trained[0]))


def _seen_before(lineage: Lineage, prefix: str, sets: Sequence[Any], keys: np.ndarray) -> np.ndarray:
    """Which of the scored examples the run has trained on from which the model began."""
    seen, source = copied(keys, lineage.keys), f"{lineage.run}, from which this run starts,"
    if seen.any():
        warnings.warn(
            f"{source} trained on {int(seen.sum())} of the {len(seen)} images on which {prefix}/... is scored, which "
            "flatters the scores. Split the data as that run did, with its seed, or score on other images.",
            stacklevel=3,
        )
    elif UNKNOWN in lineage.keys or pixel_shapes(sets) != {lineage.shape}:
        warnings.warn(
            f"flight cannot tell whether {source} trained on the images on which {prefix}/... is scored: its own are "
            "not on record in the same form, such as with the same data.fit. Make sure that it did not.",
            stacklevel=3,
        )
    return seen


def _shape(data: Any) -> Sequence[int] | None:
    """Of a data set's inputs, if they are tensors."""
    with seeding.seeded(0):  # its transforms may be random
        inputs, _ = inputs_and_labels(fetcher(data)(torch.tensor([0])))
    return inputs.shape[1:] if isinstance(inputs, torch.Tensor) else None
