"""Which classes are taken for which, as the run folder keeps it."""

import json
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from flight.core import Callback, Round, Run
from flight.data.checks import listed
from flight.errors import SetupError
from flight.evaluation.predictions import Counts
from flight.files import write_atomic
from flight.runfolder import layout


class Confusions(Callback):
    """Takes the monitors' counts, writes the latest to the run folder, and warns once of classes without examples."""

    def __init__(self, class_names: Sequence[str] | None) -> None:
        self._names = class_names

    def setup(self, run: Run) -> None:
        self._entries: dict[str, dict[str, Any]] = {}
        self._warned = False

    def add(self, key: str, counts: Sequence[Counts | None]) -> None:
        """The counts of the sets, or of the models, behind the scores `<key>/...`."""
        if known := [each for each in counts if each is not None]:
            self._entries[key] = summed(known, self._names)

    def on_evaluate(self, round: Round) -> None:
        entries, self._entries = self._entries, {}
        if round.run.folder is not None:
            path = round.run.folder / layout.CONFUSION
            if entries or path.exists():
                write_atomic(path, json.dumps({"round": round.number, "sets": entries}) + "\n")
        lacking = [
            f"{listed(each['absent'])} in {key}/..." for key, each in entries.items() if each["absent"]
        ]
        if lacking and not self._warned:
            self._warned, more = True, f"; and others in {len(lacking) - 5} more sets" * (len(lacking) > 5)
            warnings.warn(
                "These classes are absent from the scored data, and are left out of balanced_accuracy, macro_f1 "
                f"and auroc: {'; '.join(lacking[:5])}{more}.",
                stacklevel=2,
            )


def summed(counts: Sequence[Counts], names: Sequence[str] | None = None) -> dict[str, Any]:
    """The sum of confusion matrices, with each class's recall in percent, as plain data."""
    own = [(each["labels"].cpu().numpy(), each["matrix"].cpu().numpy()) for each in counts]
    labels = np.unique(
        np.concatenate([*(each["classes"].cpu().numpy() for each in counts), *(o for o, _ in own)])
    )
    total, having = np.zeros((len(labels), len(labels)), np.int64), Counter[int]()
    for occurring, matrix in own:
        places = np.searchsorted(labels, occurring)
        total[places[:, None], places] += matrix
        having.update(places[matrix.any(axis=1)].tolist())
    sizes, named = total.sum(axis=1).tolist(), dict(enumerate(names or ()))
    if names is not None and (last := labels[max(having)]) not in named:
        raise SetupError(
            f"class_names has {len(names)} names, but there is a label {last}. Name every class, from 0."
        )
    classes = [str(named.get(label, label)) for label in labels.tolist()]  # a head may have outputs to spare
    entry = {
        "classes": classes,
        "matrix": total.tolist(),
        "recall": [100 * int(total[row, row]) / size if size else None for row, size in enumerate(sizes)],
        "absent": [name for name, size in zip(classes, sizes, strict=True) if not size],
    }
    if len(counts) > 1:
        entry["sets_without"] = [len(counts) - having[row] for row in range(len(classes))]
    return entry
