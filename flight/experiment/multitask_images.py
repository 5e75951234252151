"""Image clients with label sets of their own, from one source or from several."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning import LightningModule

from flight.core.describe import content_hash
from flight.data import ImageData, ImageSet, Partition, load_images
from flight.data.checks import printable
from flight.errors import SetupError
from flight.experiment import parts
from flight.experiment.clients import Clients
from flight.experiment.entries import checked_entries
from flight.experiment.images import deal, site_names
from flight.experiment.parts import Settings

_FOR_ALL_SOURCES = {"size", "channels", "cache", "download"}


@dataclass(frozen=True)
class _Client:
    task: str
    classes: list[str]
    label_sets: list[list[int]] | None
    train: ImageSet
    test: ImageSet
    validation: ImageSet


class _Union:
    """What a backbone needs to know of all the sources' training images together."""

    def __init__(self, sets: Sequence[ImageSet]) -> None:
        self.shape = sets[0].shape
        means, deviations = np.array([images.statistics() for images in sets]).transpose(1, 0, 2)
        sizes = [len(images) for images in sets]
        mean = np.average(means, axis=0, weights=sizes)
        variance = np.average(deviations**2 + (means - mean) ** 2, axis=0, weights=sizes)
        self._statistics = mean.tolist(), np.sqrt(variance).tolist()

    def statistics(self) -> tuple[list[float], list[float]]:
        return self._statistics


def build_image_clients(settings: Settings, pooled: bool) -> Clients:
    if settings["partition"].get("unseen"):
        raise SetupError(
            f"model={settings['model']['name']} gives each client a head of its own, so there is none to score an "
            "unseen client with. Leave partition.unseen out, or use model=supervised."
        )
    sources = load_sources(settings)
    clients, report, records = [], [], {}
    for task, (data, count) in sources.items():
        if not data.train.labelled and settings.get("labelled") is None:
            raise SetupError(
                f"model=multitask needs a label for every training image, and some of {task} have none."
            )
        dealt = deal({**settings, "clients": count}, data)
        clients += _clients(task, data, dealt, pooled)
        report += [f"{task}: {line}" if len(sources) > 1 else line for line in (*data.report, *dealt.notes)]
        records[task] = {**dealt.record(), "data": data.record}
    whole = len(sources) == 1 and not pooled  # the partition's clients are the run's
    names = site_names(dealt) if whole else None
    for name, client in zip(names or range(len(clients)), clients, strict=True):
        report.append(
            f"Client {printable(name)}: {len(client.train)} images of {client.task}, {len(client.classes)} classes."
        )
    heads = [(client.task, len(client.classes), client.label_sets) for client in clients]
    union = _Union([data.train for data, _ in sources.values()])
    fingerprints = [data.fingerprint for data, _ in sources.values()]
    return Clients(
        model=partial(_model, settings, union, heads),
        train=[client.train for client in clients],
        client_test=[client.test for client in clients],
        validation=[client.validation for client in clients] if settings["partition"]["holdout"] else None,
        source=fingerprints[0] if len(sources) == 1 else content_hash(*fingerprints),
        report=report,
        record={
            **(records[task] if whole else {"sources": records}),
            "sizes": [len(client.train) for client in clients],
            "tasks": [client.task for client in clients],
            "head_classes": [client.classes for client in clients],
        },
        partition=dealt if whole else None,
        names=names,
    )


def load_sources(settings: Settings) -> dict[str, tuple[ImageData, int | None]]:
    """Each source with its number of clients, by task name."""
    section = settings["data"]
    if section["name"] != "mixed":
        return {section["name"]: (parts.build_data(settings), settings["clients"])}
    for key in ("size", "channels"):
        if section[key] is None:
            raise SetupError(f"data.{key}=null: the sources share a backbone, so give one value for all.")
    known = inspect.signature(load_images).parameters.keys() - _FOR_ALL_SOURCES - {"seed"}
    common = {key: value for key, value in parts.arguments(section).items() if key != "sources"}
    sources: dict[str, tuple[ImageData, int | None]] = {}
    for task, entry in checked_entries(settings, "sources", known).items():
        count = entry.pop("clients")
        try:
            sources[task] = load_images(**{"name": task, **common, **entry}, seed=settings["seed"]), count
        except SetupError as error:
            raise SetupError(f"In data.sources.{task}: {error}") from error
    return sources


def _clients(task: str, data: ImageData, dealt: Partition, pooled: bool) -> list[_Client]:
    """A client's head covers the classes that it holds, and it is tested on all test images of those."""
    if data.test is None:
        raise SetupError(f"{task} has no labelled test images. Set data.test_fraction above 0.")
    held = dealt.holdout_assignment or [rows[:0] for rows in dealt.assignment]
    splits = list(zip(dealt.assignment, held, strict=True))
    label_sets = [data.train.labels[np.concatenate(split)].unique() for split in splits]
    for name, labels in zip(dealt.names, label_sets, strict=True):
        if len(labels) < 2:
            raise SetupError(
                f"Client {name} of {task} holds one class, so its head would always be right. "
                "Raise partition.per_client or partition.alpha, or use fewer clients."
            )
        if not torch.isin(data.test.labels, labels).any():
            raise SetupError(f"No test image has a class of client {name} of {task}. Raise data.test_limit.")

    def client(
        train: np.ndarray, validation: np.ndarray, labels: torch.Tensor, members: Any = None
    ) -> _Client:
        assert data.test is not None
        tested = torch.isin(data.test.labels, labels).nonzero().flatten()
        sets = (data.train.subset(train), data.test.subset(tested), data.train.subset(validation))
        renumbered = [_renumbered(images, labels) for images in sets]
        return _Client(task, [dealt.classes[label] for label in labels.tolist()], members, *renumbered)

    if not pooled:
        return [client(*split, labels) for split, labels in zip(splits, label_sets, strict=True)]
    every = torch.cat(label_sets).unique()
    members = [torch.searchsorted(every, labels).tolist() for labels in label_sets]
    return [client(np.concatenate(dealt.assignment), np.concatenate(held), every, members)]


def _renumbered(images: ImageSet, labels: torch.Tensor) -> ImageSet:
    """The same pixels, with each label replaced by its place among the sorted `labels`."""
    return images.relabelled(torch.searchsorted(labels, images.labels))


def _model(settings: Settings, images: Any, heads: Sequence[Any], client: int) -> LightningModule:
    task, classes, label_sets = heads[client]
    return parts.instantiate(
        settings,
        "model",
        backbone=lambda: parts.build_backbone(settings, images),
        classes=lambda: classes,
        task_name=lambda: task,
        label_sets=lambda: label_sets,
        augment=lambda: parts.build_augment(settings),
        optimizer=lambda: parts.build_optimizer(settings),
    )
