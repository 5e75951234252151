"""Tells when a score is measured on examples that the clients train on."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from flight.core import Callback, Run
from flight.core.contracts import HasBackbone, Rebuilds, offers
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
        for (prefix, sets), own in zip(self._scored.items(), located, strict=True):
            keys = content_keys(sets)
            leaked = np.isin(own, trained) | copied(keys, self._keys)
            where = "the clients' training data"
            if prefix == "knn" and (voting := self._copied_in_bank(sets, keys) & ~leaked).any():
                where = f"{where} or the bank" if leaked.any() else "the bank"
                leaked |= voting
            if count := int(leaked.sum()):
                run.summary.setdefault(TRAINED_ON, {})[prefix] = count
                warnings.warn(
                    f"{count} of the {len(leaked)} examples on which {prefix}/... is scored are also in {where}, "
                    "which flatters the scores. Score on examples that are kept apart.",
                    stacklevel=2,
                )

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
        write_seen(run.folder, self._keys if plain else np.append(self._keys, np.uint64(UNKNOWN)))
