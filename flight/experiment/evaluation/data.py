"""The images that an evaluation learns from and is scored on."""

import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from flight.data import ImageData, ImageSet, labelled_subset, load_images
from flight.data.images import refuse_doubtful_layout
from flight.errors import SetupError, nearest
from flight.experiment.evaluation.plan import EvaluationPlan
from flight.runfolder import layout
from flight.runfolder.record import Record

Task = tuple[ImageSet, ImageSet]  # labelled and tested


def load(run: Record, plan: EvaluationPlan, architecture: dict[str, Any]) -> ImageData:
    """The plan's images, in the form that the backbone takes. A run's own must be as they were."""
    if plan.data["name"] in ("mixed", "text"):
        raise SetupError(
            f"data={plan.data['name']} has no one labelled set; its clients' own scores are in metrics.jsonl. "
            "To score image backbones, name one set, as in data=cifar10."
        )
    known = inspect.signature(load_images).parameters.keys() - {"seed"}
    if unknown := sorted(plan.data.keys() - known):
        raise SetupError(f"data.{unknown[0]} is not a setting.{nearest(unknown[0], known)}")
    data = load_with(plan, architecture, {})
    if plan.transfer:
        refuse_doubtful_layout(data)
    elif data.fingerprint != run.source:
        raise SetupError(
            f"These are not the images that {run.location} was trained on. Restore them, or give "
            f"data={plan.data['name']} with its settings to score the encoder on other images."
        )
    return data


def load_with(plan: EvaluationPlan, architecture: Mapping[str, Any], changes: Mapping[str, Any]) -> ImageData:
    form = {key: architecture[key] for key in ("size", "channels")} if plan.transfer else {}
    return load_images(**{**plan.data, **form, **changes}, seed=plan.seed)


def read_partition(folder: Path) -> dict[str, Any]:
    """The run's partition, or nothing if it was made from Python without one."""
    path = folder / layout.PARTITION
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {path}: {error}. Restore the file.") from error


def shared_task(data: ImageData, plan: EvaluationPlan, partition: dict[str, Any]) -> tuple[Task, bool]:
    """The labelled training images against the test set, and whether the former were all set aside."""
    if data.knn_bank is None or data.knn_queries is None:
        raise SetupError(
            "Scores need labelled training and test images, and this data lacks them. "
            "Name a labelled set, as in data=folder data.root=PATH."
        )
    # Drawn from the whole training set, as `partition.set_aside` draws, unless labels come from elsewhere.
    pool = data.knn_bank if data.test is None else data.train
    rows = labelled_subset(pool.labels, plan.fraction, plan.seed, data.groups if pool is data.train else None)
    same = pool is data.train and not plan.transfer and plan.changed.keys() <= {"test_limit"}
    aside = same and bool(np.isin(rows.numpy(), partition.get("set_aside", [])).all())
    return (pool.subset(rows), data.knn_queries), aside


def holdout_tasks(data: ImageData, plan: EvaluationPlan, partition: dict[str, Any]) -> dict[int, Task]:
    """Each client's own training images against its own hold-out."""
    if not partition.get("holdout"):
        raise SetupError("split=holdout needs a run that was trained with partition.holdout above 0.")
    tasks = {}
    for client, parts in enumerate(zip(partition["assignment"], partition["holdout"], strict=True)):
        own, held = map(data.train.subset, parts)
        if not (own.labels >= 0).any() or not (held.labels >= 0).any():
            raise SetupError(f"Client {client} lacks labelled images for split=holdout. Use split=test.")
        tasks[client] = (
            own.subset(labelled_subset(own.labels, plan.fraction, plan.seed)),
            held.subset((held.labels >= 0).nonzero().flatten()),
        )
    return tasks
