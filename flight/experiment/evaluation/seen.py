"""Which of an evaluation's images the run has trained on."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from flight.core.describe import content_hash
from flight.data import ImageData, ImageSet
from flight.data.decoding.forms import Form
from flight.data.overlap import content_keys, copied
from flight.data.pixels import UNKNOWN
from flight.data.sources.splits import drew_holdout, with_unseen_holdout
from flight.errors import SetupError
from flight.experiment.evaluation.data import load_with
from flight.experiment.evaluation.plan import EvaluationPlan
from flight.experiment.multitask_images import load_sources
from flight.runfolder.record import Record
from flight.runfolder.seen import read_seen

# With other values of these, one file gives other pixels.
_FORM = {key: value for key, value in asdict(Form()).items() if key not in ("size", "channels")}


class Seen:
    """The run's training images: from its record or, if it has none, from its data, should they be as they were.

    Attributes:
        complete: False if some or all of them are not known.
    """

    def __init__(self, run: Record, plan: EvaluationPlan, partition: Mapping[str, Any]) -> None:
        self._run, self._plan = run, plan
        self._keys = trained_keys(run, partition, plan.data)
        self.complete = UNKNOWN not in self._keys
        self._rows = np.empty(0, np.int64)  # of images that are known only in the run's own form

    def among(self, images: ImageSet) -> np.ndarray:
        return copied(content_keys([images]), self._keys) | np.isin(images.rows.numpy(), self._rows)

    def avoided(self, data: ImageData, architecture: Mapping[str, Any]) -> ImageData:
        """Other images than the run's own, with any hold-out drawn from those that it has not seen."""
        if data.knn_bank is None or data.knn_queries is None:
            return data
        self._look_in_other_forms(architecture)
        if not drew_holdout(data):
            return data
        if not self.complete and _share_a_folder(self._plan.data, _sections(self._run)):
            raise SetupError(
                f"{self._run.location} trained on images in this folder, which have changed since, and it did not "
                "record which. A new hold-out would test on them. Restore the images as they were, or put "
                "images that the run has not seen in a test split."
            )
        seen = [self.among(part) for part in (data.knn_bank, data.knn_queries)]
        return with_unseen_holdout(data, np.concatenate(seen), self._plan.seed) if seen[1].any() else data

    def _look_in_other_forms(self, architecture: Mapping[str, Any]) -> None:
        plan = self._plan
        if plan.data["name"] not in ("folder", "manifest", "arrays"):
            return
        forms = [_form(plan.data)]
        for form in map(_form, _sections(self._run) or [{}]):
            if form not in forms:
                forms.append(form)
                with suppress(SetupError):  # images that this form refuses are not those of the run
                    data = load_with(plan, architecture, form)
                    for part in filter(None, (data.knn_bank, data.knn_queries)):
                        self._rows = np.union1d(self._rows, part.rows.numpy()[self.among(part)])


def trained_keys(
    run: Record, partition: Mapping[str, Any], now: Mapping[str, Any] | None = None
) -> np.ndarray:
    """The keys of a run's training images, with UNKNOWN for any others. The data settings `now` say where they lie."""
    keys = read_seen(Path(run.location))
    keys = _rebuilt(run, now or {}, partition) if keys is None else keys
    return np.array([UNKNOWN], np.uint64) if keys is None else keys.astype(np.uint64)


def _rebuilt(run: Record, now: Mapping[str, Any], partition: Mapping[str, Any]) -> np.ndarray | None:
    own = run.config.get("data")
    # The record of a run that began from another also held that one's images.
    if run.from_python or not isinstance(own, dict) or run.config.get("init"):
        return None
    own = own | ({"download": False} if "download" in own else {})
    moved = {key: value for key, value in now.items() if key in own and key.endswith(("root", "cache"))}
    for section in (own, own | moved) if moved else (own,):
        try:
            sources = load_sources({**run.config, "data": section})
        except SetupError:
            continue
        prints = [data.fingerprint for data, _ in sources.values()]
        if run.source in (prints[0], content_hash(*prints)):
            sets = []
            for task, (data, _) in sources.items():
                dealt = partition.get("sources", {}).get(task, partition).get("assignment")
                sets.append(data.train.subset(np.concatenate(dealt)) if dealt else data.train)
            return content_keys(sets)
    return None


def _sections(run: Record) -> list[Mapping[str, Any]]:
    """The settings of each source of the run's images."""
    own = run.config.get("data")
    return list((own.get("sources") or {"": own}).values()) if isinstance(own, dict) else []


def _form(section: Mapping[str, Any]) -> dict[str, Any]:
    return {key: section.get(key, default) for key, default in _FORM.items()}


def _share_a_folder(asked: Mapping[str, Any], own: Sequence[Mapping[str, Any]]) -> bool:
    root = Path(asked.get("labelled_root") or asked["root"]).resolve()
    others = [Path(section["root"]).resolve() for section in own if section.get("root")]
    return any(root.is_relative_to(other) or other.is_relative_to(root) for other in others)
