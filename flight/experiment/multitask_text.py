"""Text clients: each data set is a folder of JSON Lines files, cut into consecutive shards."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lightning import LightningModule

from flight.core.describe import content_hash
from flight.data.checks import check_fraction
from flight.data.partitions.subsets import holdout_count
from flight.errors import SetupError, check_count, check_flag
from flight.experiment import parts
from flight.experiment.clients import Clients
from flight.experiment.entries import checked_entries
from flight.experiment.parts import Settings
from flight.runfolder.settings import flatten
from flight.text import (
    AnswerSet,
    Bert,
    LabelledSet,
    PairSet,
    QuestionAnswerer,
    TextClassifier,
    TextGenerator,
    read_rows,
)
from flight.text.rows import Row


class _Kind(NamedTuple):
    """A task's data set and module, with the settings that only they take."""

    data: Callable[..., Any]
    data_keys: tuple[str, ...]
    model: Callable[..., LightningModule]
    model_keys: tuple[str, ...]


_DECODING = ("beams", "length_penalty", "no_repeat_ngram", "min_new_tokens", "max_new_tokens")
_KINDS = {
    "classification": _Kind(LabelledSet, (), TextClassifier, ()),
    "question_answering": _Kind(AnswerSet, ("stride", "all_windows"), QuestionAnswerer, ("answer_tokens",)),
    "generation": _Kind(PairSet, ("target_tokens",), TextGenerator, ("label_smoothing", *_DECODING)),
}
_LENGTHS = ("max_tokens", "assign_tokens")
_FOR_ANY_TASK = ("clients", "task", "folder", "limit", "test_limit", *_LENGTHS)
MOST_CLASSES = 100_000


def build_text_clients(settings: Settings, pooled: bool) -> Clients:
    _check_unused(settings)
    root, entries = _entries(settings)
    shared = {**settings["model"], **settings["data"]}
    files = {
        name: _read(name, root / str(entry.get("folder", name)), entry, shared)
        for name, entry in entries.items()
    }
    bert = Bert(str(shared["pretrained"]))
    common = {key: shared[key] for key in ("dropout", "probe_tokens")}
    common["optimizer"] = parts.build_optimizer(settings)
    names: list[str] = []
    makers, train, test, validation, report = [], [], [], [], []
    for name, (train_rows, test_rows) in files.items():
        options, task = shared | entries[name], train_rows[0].task
        kind = _KINDS[task]
        head = {key: options[key] for key in kind.model_keys}
        if task == "classification":
            head["classes"] = _classes(train_rows, test_rows)
        make_set = partial(kind.data, bert=bert, **{key: options[key] for key in _LENGTHS + kind.data_keys})
        trained, scored = ({"training": flag} if kind.data is AnswerSet else {} for flag in (True, False))
        shards = _shards(name, train_rows, test_rows, options, settings["partition"]["holdout"])
        if pooled:
            shards = [[[row for rows in split for row in rows] for split in zip(*shards, strict=True)]]
        for own, held, tested in shards:
            report.append(
                f"Client {len(names)}: {name}, {task}, {_summary(own)} to train and {len(tested)} to test."
            )
            names.append(name)
            makers.append(partial(kind.model, bert, task_name=name, **common, **head))
            train.append(make_set(own, **trained))
            validation.append(make_set(held, **scored))
            test.append(make_set(tested, **scored))
    return Clients(
        model=partial(_model, makers),
        train=train,
        client_test=test,
        validation=validation if settings["partition"]["holdout"] else None,
        source=content_hash(*(row.values for splits in files.values() for rows in splits for row in rows)),
        report=report,
        record={"tasks": names, "sizes": [len(data) for data in train]},
    )


def _model(makers: Sequence[Callable[[], LightningModule]], client: int) -> LightningModule:
    return makers[client]()


def _check_unused(settings: Settings) -> None:
    for group, neutral in (("partition", "iid"), ("backbone", "cnn"), ("augment", "none")):
        if settings[group]["name"] != neutral:
            raise SetupError(
                f"{group}={settings[group]['name']} is for images. With data=text, leave it out."
            )
    for key in ("partition.set_aside", "partition.unseen", "labelled"):
        if flatten(settings).get(key):
            raise SetupError(f"{key} is for images. With data=text, leave it out.")
    check_fraction("partition.holdout", settings["partition"]["holdout"])


def _entries(settings: Settings) -> tuple[Path, dict[str, dict[str, Any]]]:
    """The root and its data sets. Without `data.tasks`, all that are there share the clients evenly."""
    if not settings["data"]["root"]:
        raise SetupError("Set data.root to the folder whose subfolders hold train.jsonl and test.jsonl.")
    root = Path(settings["data"]["root"]).expanduser()
    if settings["data"]["tasks"] is not None:
        known = [
            *_FOR_ANY_TASK,
            *(key for kind in _KINDS.values() for key in kind.data_keys + kind.model_keys),
        ]
        return root, checked_entries(settings, "tasks", known)
    if (root / "train.jsonl").exists():
        return root.parent, {root.name: {"clients": settings["clients"]}}
    names = sorted(path.parent.name for path in root.glob("[!.]*/train.jsonl"))
    if not names:
        raise SetupError(f"There is no train.jsonl in data.root={root} or in a folder just below it.")
    check_count(f"With {len(names)} data sets in {root}, clients", settings["clients"], len(names))
    counts = map(len, np.array_split(range(settings["clients"]), len(names)))
    return root, {name: {"clients": count} for name, count in zip(names, counts, strict=True)}


def _read(name: str, folder: Path, entry: Settings, shared: Settings) -> tuple[list[Row], list[Row]]:
    train = read_rows(folder / "train.jsonl", entry.get("task"))
    task = train[0].task
    for key in sorted(entry.keys() - {*_FOR_ANY_TASK, *_KINDS[task].data_keys, *_KINDS[task].model_keys}):
        raise SetupError(f"data.tasks.{name}.{key} does nothing for {task}. Leave it out.")
    check_flag("all_windows", entry.get("all_windows", shared["all_windows"]))
    return train, read_rows(folder / "test.jsonl", task)


def _classes(train: list[Row], test: list[Row]) -> int:
    highest = max(train, key=lambda row: row["label"])
    if highest["label"] >= MOST_CLASSES:
        raise SetupError(
            f"{highest.place}: label is {highest['label']}. Number the classes 0, 1, 2 and so on."
        )
    known = {row["label"] for row in train}
    if len(known) < 2:
        raise SetupError(
            f"{highest.place}: every row has the label {highest['label']}. Give two classes or more."
        )
    if odd := next((row for row in test if row["label"] not in known), None):
        raise SetupError(
            f"{odd.place}: no training row has the label {odd['label']}. Number both files alike."
        )
    return highest["label"] + 1


def _shards(
    name: str, train: list[Row], test: list[Row], options: Settings, holdout: float
) -> list[list[list[Row]]]:
    """Each client's training, validation and test rows."""
    count, cuts = options["clients"], []
    for key, rows, least in (("limit", train, 2 if holdout else 1), ("test_limit", test, 1)):
        if options[key] is not None:
            check_count(f"{name}'s {key}", options[key])
        kept = rows[: options[key]]
        if len(kept) < least * count:
            raise SetupError(
                f"{name} has {len(kept)} rows within its {key} for {count} clients, who need {least} each. "
                "Use fewer clients or more rows."
            )
        cuts.append(
            [kept[len(kept) * part // count : len(kept) * (part + 1) // count] for part in range(count)]
        )
    shards = []
    for own, tested in zip(*cuts, strict=True):
        held = holdout_count(len(own), holdout) if holdout else 0
        shards.append([own[: len(own) - held], own[len(own) - held :], tested])
    return shards


def _summary(rows: list[Row]) -> str:
    """The count and, since a sorted file gives lopsided shards, how many classes are among them."""
    labels = {row["label"] for row in rows if row.task == "classification"}
    return f"{len(rows)} rows" + (f" of {len(labels)} classes" if labels else "")
