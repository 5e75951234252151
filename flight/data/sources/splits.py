"""From a decoded source to training and test images."""

import hashlib
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from flight.core.seeding import rng
from flight.data.checks import listed, printable
from flight.data.images import ImageData, ImageSet
from flight.data.overlap import content_keys, copied
from flight.data.partitions.groups import Units, at, in_both, numbered
from flight.data.partitions.subsets import held_out, limited
from flight.data.sources.source import Source
from flight.errors import SetupError

_DUPLICATES = "test images have duplicates among the training images, which flatters scores"


def split_source(
    source: Source, seed: int, test_fraction: float, limit: int | None, test_limit: int | None
) -> ImageData:
    """Hold out a test set if the source has none, apply the limits, and report what is odd."""
    labels = source.images.labels.numpy()
    codes = {site: code for code, site in enumerate(sorted(set(source.sites or []), key=str))}
    sites = np.array([codes[site] for site in source.sites]) if source.sites else np.zeros_like(labels)
    report, record = list(source.report), dict(source.record)

    train, test = np.flatnonzero(~source.tested), np.flatnonzero(source.tested & (labels >= 0))
    if not len(train):
        raise SetupError("No training image is left. Check the training split under data.root.")
    if unlabelled := int(source.tested.sum()) - len(test):
        report.append(f"{unlabelled} test images have no label and are not used.")
    if not len(test) and test_fraction and (labels[train] >= 0).any():
        units = Units(labels[train], at(source.groups, train))
        heads = train[units.heads]
        drawn = train[
            units.members(held_out(labels[heads], sites[heads], test_fraction, rng(seed, "test holdout")))
        ]
        train, test = np.setdiff1d(train, drawn), drawn[labels[drawn] >= 0]
        whole = "" if source.groups is None else ", in whole groups"
        report.append(
            f"No labelled test split: {len(test)} images are held out (data.test_fraction, by seed{whole})."
        )
        if unlabelled := len(drawn) - len(test):
            report.append(f"{unlabelled} images of the held-out groups have no label and are not used.")
        record["holdout"] = {"fraction": test_fraction, "seed": seed, "files": _files(source, test)}
    _note_duplicates(source, train, source, test, report, record)
    _note_shared_groups(at(source.groups, train), at(source.groups, test), report, record)

    # Every seed is scored on the same part of a test split.
    limits = (("limit", train, limit, seed), ("test_limit", test, test_limit, 0))
    kept = []
    for setting, rows, most, key in limits:
        if most is not None and most < len(rows):
            report.append(f"data.{setting} keeps {most} of {len(rows)} images.")
            rows = rows[limited(labels[rows], sites[rows], most, rng(key, setting))]
        elif most is not None and most > len(rows):
            report.append(
                f"data.{setting}={most} is more than there are, so all {len(rows)} images are kept."
            )
        kept.append(rows)
    train, test = kept

    bank = train[labels[train] >= 0]
    shape = " x ".join(map(str, source.images.shape))
    report.append(f"Images: {len(train)} for training and {len(test)} for testing, each {shape}")
    record.update(train=len(train), test=len(test), shape=list(source.images.shape), classes=source.classes)
    _note_classes(source, labels[train], labels[test], report, record)
    scored = bool(len(bank) and len(test))
    train_set = source.images.subset(train)
    test_set = source.images.subset(test) if len(test) else None
    return ImageData(
        train=train_set,
        test=test_set,
        knn_bank=(train_set if len(bank) == len(train) else source.images.subset(bank)) if scored else None,
        knn_queries=test_set if scored else None,
        classes=source.classes,
        sites=_training_sites(source, train, report),
        fingerprint=source.fingerprint(),
        report=report,
        record=record,
        test_sites=at(source.sites, test) if len(test) else None,
        groups=at(source.groups, train),
        test_groups=at(source.groups, test) if len(test) else None,
    )


def with_labelled_set(
    data: ImageData, source: Source, other: Source, seed: int, test_fraction: float, test_limit: int | None
) -> ImageData:
    """The unlabelled `data`, which came from `source`, scored on the images of `other`."""
    labelled = split_source(other, seed, test_fraction, None, test_limit)
    if labelled.knn_bank is None or labelled.knn_queries is None:
        raise SetupError(
            "data.labelled_root gives no labelled training and test images. It needs a folder for each "
            "class or a label column, and a test split or a data.test_fraction above 0."
        )
    report, record = list(data.report), {**data.record, "labelled": labelled.record}
    _note_duplicates(
        source, data.train.rows.numpy(), other, labelled.knn_queries.rows.numpy(), report, record
    )
    _note_shared_groups(data.groups, labelled.test_groups, report, record)
    return replace(
        data,
        test=None,
        test_sites=None,
        test_groups=None,
        labelled_set=labelled,
        knn_bank=labelled.knn_bank,
        knn_queries=labelled.knn_queries,
        classes=labelled.classes,
        fingerprint=hashlib.sha256((data.fingerprint + labelled.fingerprint).encode()).hexdigest(),
        report=[
            *report,
            "Scores come from data.labelled_root:",
            *(f"  {line}" for line in labelled.report),
        ],
        record=record,
    )


def drew_holdout(data: ImageData) -> bool:
    """Whether the test images were drawn by the seed, for want of a test split."""
    return "holdout" in data.record.get("labelled", data.record)


def with_unseen_holdout(data: ImageData, seen: np.ndarray, seed: int) -> ImageData:
    """Exchange the held-out images that a model has seen for unseen ones of their class, as far as there are any.

    `seen` has an entry for each image of `knn_bank`, then for each of `knn_queries`. Only those two are changed.
    A group moves as one, and counts as seen if any of its images is.
    """
    bank, queries = data.knn_bank, data.knn_queries
    assert bank is not None
    assert queries is not None
    every = ImageSet(
        bank._pixels, torch.cat([bank.labels, queries.labels]), torch.cat([bank.rows, queries.rows])
    )
    labels, drawn = every.labels.numpy(), np.arange(len(every)) >= len(bank)
    groups = _scored_groups(data.labelled_set or data, every)
    seen = np.isin(groups, groups[seen])
    heads = np.isin(np.arange(len(every)), Units(labels, groups).heads)
    tested, generator = drawn & ~seen, rng(seed, "unseen holdout")
    for label, count in sorted(Counter(labels[heads & drawn & seen].tolist()).items()):
        spare = np.flatnonzero(heads & ~drawn & ~seen & (labels == label))
        tested[generator.permutation(spare)[:count]] = True
    tested = np.isin(groups, groups[tested])
    if not tested.any():
        raise SetupError(
            f"The run trained on all {len(every)} labelled images, so none is left to test on. "
            "Name a data set with images that it has not seen."
        )
    bank, queries = every.subset(np.flatnonzero(~tested)), every.subset(np.flatnonzero(tested))
    outdated = ("Images: ", "Classes: ")  # they count by the first draw
    report = [
        line for line in data.report if _DUPLICATES not in line and not line.lstrip().startswith(outdated)
    ]
    report.append(
        f"Warning: the run trained on {int((drawn & seen).sum())} of the {int(drawn.sum())} images that were drawn "
        f"for testing. It is tested on {len(queries)} that it has not seen instead."
    )
    if lost := sorted(set(labels[drawn].tolist()) - set(labels[tested].tolist())):
        report.append(
            f"Warning: classes with no unseen test image: {listed(data.classes[at] for at in lost)}"
        )
    if count := int(copied(content_keys([queries]), content_keys([bank])).sum()):
        report.append(f"Warning: {count} {_DUPLICATES}.")
    untested = replace(data, test=None, test_sites=None, test_groups=None)
    return replace(untested, knn_bank=bank, knn_queries=queries, report=report)


def _scored_groups(data: ImageData, images: ImageSet) -> np.ndarray:
    """A number for the group of each of these images, which are among the training and test images."""
    if data.groups is None or data.test is None or data.test_groups is None:
        return np.arange(len(images))
    rows = torch.cat([data.train.rows, data.test.rows]).tolist()
    groups = dict(zip(rows, [*data.groups, *data.test_groups], strict=True))
    return numbered([groups[row] for row in images.rows.tolist()])


def _note_shared_groups(
    train: list[Any] | None, test: list[Any] | None, report: list[str], record: dict[str, Any]
) -> None:
    if train is None or test is None:
        return
    record["groups_in_train_and_test"] = names = in_both(train, test)
    if names:
        report.append(
            f"Warning: {len(names)} groups have both training and test images, which flatters scores: {listed(names)}"
        )


def _files(source: Source, rows: np.ndarray) -> list[str]:
    return [source.files[row] for row in rows] if source.files else []


def _note_duplicates(
    source: Source,
    train: np.ndarray,
    other: Source,
    test: np.ndarray,
    report: list[str],
    record: dict[str, Any],
) -> None:
    """Find the `test` rows of `other` whose pixels equal those of a `train` row of `source`."""
    if source.hashes is None or other.hashes is None:
        return
    trained = dict(zip(source.hashes[train].tolist(), _files(source, train), strict=True))
    tested = zip(other.hashes[test].tolist(), _files(other, test), strict=True)
    record["duplicates"] = [{"train": trained[key], "test": file} for key, file in tested if key in trained]
    if pairs := [f"{pair['test']} = {pair['train']}" for pair in record["duplicates"]]:
        report.append(f"Warning: {len(pairs)} {_DUPLICATES}: {listed(pairs, 3)}")


def _note_classes(
    source: Source, train: np.ndarray, test: np.ndarray, report: list[str], record: dict[str, Any]
) -> None:
    trained, tested = (
        Counter(source.classes[label] for label in part.tolist() if label >= 0) for part in (train, test)
    )
    if not trained:
        report.append("The training images have no labels, so scores need data.labelled_root.")
    else:
        counts = (f"{name} ({trained[name]})" for name in source.classes)
        report.append(f"Classes: {len(source.classes)}, with training images: {listed(counts, 12)}")
        if unlabelled := len(train) - trained.total():
            report.append(f"{unlabelled} training images have no label and stay out of the kNN bank.")
    if trained and tested:
        if not trained.keys() & tested.keys():
            raise SetupError(
                f"The training classes ({listed(sorted(trained))}) and the test classes "
                f"({listed(sorted(tested))}) have none in common. Check their names and data.limit."
                + (
                    f" If {printable(source.files[-1])} and the like have no labels, set data.test_split=none."
                    if source.files and source.tested.any()
                    else ""
                )
            )
        record["classes_only_in_test"] = sorted(tested.keys() - trained.keys())
        record["classes_only_in_train"] = sorted(trained.keys() - tested.keys())
        if names := record["classes_only_in_test"]:
            report.append(f"Warning: classes seen only in test, which always count as wrong: {listed(names)}")
        if names := record["classes_only_in_train"]:
            report.append(f"Classes with no test image: {listed(names)}")


def _training_sites(source: Source, train: np.ndarray, report: list[str]) -> list[str] | None:
    if source.sites is None:
        return None
    sites = [str(source.sites[row]) for row in train]
    sizes = Counter(sites)
    counts = (f"{printable(site)} ({sizes[site]})" for site in sorted(sizes))
    report.append(f"Sites: {len(sizes)}, with training images: {listed(counts, 12)}")
    if lost := sorted({site for site in source.sites if site is not None} - sizes.keys()):
        report.append(f"Warning: sites with no training image, which are not clients: {listed(lost)}")
    return sites
