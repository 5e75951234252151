"""An .npz file in MedMNIST's form: train_images and train_labels, and the same for val and test."""

import math
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from PIL import Image

from flight.data.checks import composed, listed, printable
from flight.data.decoding.cache import PixelWriter, cached
from flight.data.decoding.decode import Span, opaque
from flight.data.decoding.forms import MAX_SIZE, Form, fitted
from flight.data.decoding.ingest import DEFAULT_SIZE, LARGEST_OWN_SIZE, version_of
from flight.data.images import UNLABELLED, ImageSet
from flight.data.pixels import Pixels, key_of
from flight.data.progress import tracked
from flight.data.sources.own import note_forms, splits_used
from flight.data.sources.source import Source
from flight.errors import SetupError

SPLITS = ("train", "val", "test")


def load_arrays(path: Path, form: Form, cache: Path, test_split: str) -> Source:
    """The training images, then those of the split that is tested on. Nothing is unpickled."""
    with _opened(path) as archive:
        if "train_images" not in archive:
            raise SetupError(
                f"{printable(path)} has no array called train_images, only {listed(archive.files) or 'none'}. "
                "Save it with train_images and train_labels, and the same for val or test if it has them."
            )
        shapes = _shapes(archive, path)
        labels = {split: _labels(archive, split, shapes, path) for split in SPLITS}
        unread = sorted(
            set(archive.files) - {f"{split}_{kind}" for split in SPLITS for kind in ("images", "labels")}
        )
    sizes = +Counter({split: shape[0] for split, shape in shapes.items()})
    counts = ", ".join(f"{size} {split}" for split, size in sizes.items())
    report = [
        f"Data: {printable(path)}",
        f"Arrays: {counts}" + (f"; not read: {listed(unread)}" if unread else ""),
    ]
    record: dict[str, Any] = {}
    labelled = {split for split in sizes if any(label is not None for label in labels[split])}
    used = splits_used(sizes, labelled, test_split, report, record)

    sides = {side for split in used for side in shapes[split][1:3]}
    own = max(sides) if len(sides) == 1 and max(sides) <= LARGEST_OWN_SIZE else DEFAULT_SIZE
    colour = any(shapes[split][3] > 2 for split in used)
    form = replace(form, size=form.size or own, channels=form.channels or (3 if colour else 1))
    files, pixels, facts = _converted(path, {split: shapes[split] for split in used}, form, cache)
    note_forms(facts, form, pixels.tensor.shape[-1], report)
    every = [label for split in used for label in labels[split]]
    if len({type(label) for label in every if label is not None}) > 1:
        raise SetupError(
            f"{printable(path)} has numbers as labels in one split and text in another. Use one kind."
        )
    classes = sorted(set(every) - {None})
    codes = {None: UNLABELLED, **{label: code for code, label in enumerate(classes)}}
    return Source(
        images=ImageSet(pixels, [codes[label] for label in every]),
        tested=np.arange(len(every)) >= sizes["train"],
        classes=list(map(str, classes)),
        files=files,
        hashes=np.array(facts["hashes"]),
        report=report,
        record=record,
    )


def every_image(path: Path, form: Form, cache: Path) -> tuple[list[str], Pixels, dict[str, Any]]:
    """The names, pixels and facts of the images of all the splits, of which none is needed. No label is read."""
    with _opened(path) as archive:
        shapes = {split: shape for split, shape in _shapes(archive, path).items() if shape[0]}
        if not shapes:
            raise SetupError(
                f"{printable(path)} has no images in an array called train_images, val_images or test_images. "
                f"It holds {listed(archive.files) or 'nothing'}. Save them under one of those names."
            )
    return _converted(path, shapes, form, cache)


def _converted(
    path: Path, shapes: dict[str, tuple[int, ...]], form: Form, cache: Path
) -> tuple[list[str], Pixels, dict[str, Any]]:
    names = [f"{split}_images[{index}]" for split, shape in shapes.items() for index in range(shape[0])]

    def build(writer: PixelWriter) -> dict[str, Any]:
        assert form.size is not None
        assert form.channels is not None
        writer.start(len(names), (form.channels, form.size, form.size))
        facts: dict[str, Any] = {"hashes": [], "spans": [], "multi_frame": 0}
        for image in tracked(_images(path, [*shapes], form, facts["spans"]), len(names), "Converting images"):
            writer.add(content := fitted(opaque(image, form.background), form))
            facts["hashes"].append(f"{key_of(content):016x}")
        resized = (shape[0] for shape in shapes.values() if set(shape[1:3]) != {form.size})
        return {**facts, "resized": sum(resized)}

    return names, *cached(cache, [str(path), asdict(form), [*shapes]], version_of([str(path)]), build)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            yield archive
    except SetupError:
        raise
    except (
        OSError,
        ValueError,
        KeyError,
        EOFError,
        RuntimeError,
        MemoryError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise SetupError(
            f"Cannot read {printable(path)} as an .npz file ({printable(error)}). It should come from numpy.savez, "
            "with arrays of numbers or text: flight never loads pickled objects."
        ) from error


def _shapes(archive: Any, path: Path) -> dict[str, tuple[int, ...]]:
    return {split: _shape(archive, name, path) for split in SPLITS if (name := f"{split}_images") in archive}


def _shape(archive: Any, name: str, path: Path) -> tuple[int, ...]:
    """Images, height, width and channels, from the array's header alone."""
    with archive.zip.open(f"{name}.npy") as file:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, kind = read(file)
    where = f"{printable(path)}: {name} has shape {shape}"
    if kind.kind not in "buif":
        pickled = " flight never loads pickled objects." * kind.hasobject
        raise SetupError(f"{where} and type {kind}.{pickled} Save images of one size as an array of numbers.")
    if not math.prod(shape[:1]):
        return 0, 0, 0, 0
    if (
        len(shape) not in (3, 4)
        or (len(shape) == 4 and shape[3] > 4)
        or not all(0 < side <= 4 * MAX_SIZE for side in shape[1:])
    ):
        first = len(shape) == 4 and shape[1] in (1, 3, 4)
        remedy = (
            "Move its channels last, with transpose(0, 2, 3, 1)" if first else "3D volumes are not supported"
        )
        raise SetupError(f"{where}, not (images, height, width) with up to 4 channels last. {remedy}.")
    return (*shape, 1)[:4]


def _labels(archive: Any, split: str, shapes: dict[str, tuple[int, ...]], path: Path) -> list[Any]:
    """A whole number or a text for each image, or None where the label is absent, blank or -1."""
    name, count = f"{split}_labels", shapes.get(split, (0,))[0]
    if name not in archive:
        return [None] * count
    labels, where = np.atleast_1d(archive[name]), f"{printable(path)}: {name}"
    if len(labels) != count or labels.ndim > 2:
        raise SetupError(
            f"{where} has shape {labels.shape} for {count} {split}_images. Give one label for each."
        )
    if labels.ndim == 2 and labels.shape[1] != 1 and count:
        if labels.dtype.kind not in "buif" or not (
            np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()
        ):
            raise SetupError(
                f"{where} is multi-label: it has {labels.shape[1]} values for each image, which are not one-hot, and "
                "flight gives each image one class. Save one of its columns as the labels, or leave the labels out."
            )
        labels = labels.argmax(axis=1)
    labels = labels.ravel()
    if labels.dtype.kind in "SU":
        return [composed(label) or None for label in labels.astype(str).tolist()]
    if (
        labels.dtype.kind not in "buif"
        or not (np.isfinite(labels) & (labels == labels // 1) & (labels >= -1)).all()
    ):
        raise SetupError(
            f"{where} does not hold classes. Use text, or whole numbers from 0 with -1 for no label."
        )
    if -1 in labels and set(labels.tolist()) == {-1, 1}:
        raise SetupError(
            f"{where} holds -1 and 1, and -1 means no label. If these are two classes, use 0 and 1."
        )
    return [None if label == UNLABELLED else int(label) for label in labels.tolist()]


def _images(path: Path, splits: list[str], form: Form, spans: list[Span]) -> Iterator[Image.Image]:
    """Each image in 8 bits. `spans` gets the range of each array that has more."""
    for split in splits:
        with _opened(path) as archive:
            array = archive[f"{split}_images"]
        span = None
        if array.dtype != np.uint8:
            white = 65535.0 if array.dtype.kind in "ui" else 1.0
            span = Span(
                float(array.min()),
                float(array.max()),
                form.pixel_min or 0.0,
                white if form.pixel_max is None else form.pixel_max,
            )
            if not np.isfinite(span).all():
                raise SetupError(
                    f"{printable(path)}: {split}_images holds NaN or infinite values. Replace them."
                )
            spans.append(span)
        for image in array[..., 0] if array.shape[3:] == (1,) else array:
            yield Image.fromarray(image if span is None else span.scaled(image).round().astype(np.uint8))
