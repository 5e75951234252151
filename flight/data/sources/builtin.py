"""The data sets that are known by name."""

import gzip
import math
import os
import pickle
import socket
import struct
import zlib
from collections.abc import Iterator
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from flight.core.seeding import rng
from flight.data.decoding.cache import PixelWriter, cached, exclusively
from flight.data.decoding.forms import Form, fitted
from flight.data.images import ImageSet
from flight.data.partitions.subsets import limited
from flight.data.pixels import Pixels
from flight.data.progress import say, tracked
from flight.data.sources.source import Source
from flight.errors import SetupError, check_range

DIGITS_SIZE = 16
DIGITS_TESTED = 397
TORCHVISION = {
    "mnist": "MNIST",
    "fashion_mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}
IDX_FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
IN_MEMORY_BYTES = 2**25
SILENCE_SECONDS = 30
_DOWNLOAD_ERRORS = (OSError, RuntimeError, HTTPException, EOFError)

# Training pixels and labels, then test pixels and labels. Pixels are (images, channels, height, width).
Arrays = list[np.ndarray]


def load_digits(form: Form, cache: Path) -> Source:
    """scikit-learn's 8 x 8 digits. The test images are the same for every seed."""
    from sklearn import datasets

    digits = datasets.load_digits()
    labels = digits.target.astype(np.int64)
    tested = np.zeros(len(labels), dtype=bool)
    tested[limited(labels, np.zeros_like(labels), DIGITS_TESTED, rng(0, "digits test split"))] = True
    native = np.rint(digits.images * (255 / 16)).astype(np.uint8)[:, None]
    pixels = _converted("digits", native, replace(form, size=form.size or DIGITS_SIZE), cache)
    return Source(
        ImageSet(pixels, labels), tested, list("0123456789"), report=["Data: scikit-learn's digits"]
    )


def load_published(name: str, root: Path | None, download: bool, form: Form, cache: Path) -> Source:
    """MNIST, Fashion-MNIST, CIFAR-10 or CIFAR-100, with its own test split."""
    from torchvision import datasets

    kind = getattr(datasets, TORCHVISION[name])
    root = root or cache / "downloads"
    read = _read_cifar if name.startswith("cifar") else _read_idx
    (train, train_labels, test, test_labels), classes = read(name, kind, root, download)
    labels = np.concatenate([train_labels, test_labels]).astype(np.int64)
    pixels = _converted(name, np.ascontiguousarray(np.concatenate([train, test])), form, cache)
    tested = np.arange(len(labels)) >= len(train)
    return Source(ImageSet(pixels, labels), tested, classes, report=[f"Data: {name} in {root}"])


def _read_cifar(name: str, kind: Any, root: Path, download: bool) -> tuple[Arrays, list[str]]:
    def splits() -> list[Any]:
        return [kind(str(root), train=train, download=False) for train in (True, False)]

    if root.name == kind.base_folder:
        root = root.parent
    remedy = f"Fetch {kind.url} and unpack it in {root}, so that {root / kind.base_folder} exists"
    try:
        parts = splits()
    except (RuntimeError, OSError, pickle.UnpicklingError):
        _download(name, kind, root, download, remedy)
        parts = splits()
    arrays = [array for part in parts for array in (part.data.transpose(0, 3, 1, 2), np.array(part.targets))]
    return arrays, list(parts[0].classes)


def _read_idx(name: str, kind: Any, root: Path, download: bool) -> tuple[Arrays, list[str]]:
    """torchvision would insist on its own folders and unpack into them, so the files are read here."""
    folders = (root / TORCHVISION[name] / "raw", root)
    files = _find_idx(folders)
    if files is None or (files[0].parent != root and (root / ".lock").exists() and _writable(root)):
        names = ", ".join(f"{file}.gz" for file in IDX_FILES)
        remedy = f"Fetch {names} from {kind.mirrors[0]} and put them in {folders[0]}"
        if files is None:
            _download(name, kind, root, download, remedy)
        with exclusively(root, "data.root"):  # another job may still be unpacking
            files = _find_idx(folders)
        if files is None:
            raise SetupError(f"data={name} is not in {root}. {remedy}.")
    arrays = [_idx_array(file) for file in files]
    for images, labels in (arrays[:2], arrays[2:]):
        if images.shape != (len(labels), 28, 28) or labels.ndim != 1 or labels.max(initial=0) > 9:
            raise SetupError(
                f"The files in {files[0].parent} are not those of data={name}. Fetch them again."
            )
    _refuse_twin(name, files[1].parent, arrays[1])
    classes = list("0123456789") if name == "mnist" else list(kind.classes)
    return [array[:, None] if array.ndim == 3 else array for array in arrays], classes


def _find_idx(folders: tuple[Path, ...]) -> list[Path] | None:
    # Packed files come first: they carry a checksum, and are whole before another job unpacks them.
    for folder in folders:
        for suffix in (".gz", ""):
            files = [folder / f"{file}{suffix}" for file in IDX_FILES]
            if all(file.is_file() for file in files):
                return files
    return None


def _writable(folder: Path) -> bool:
    return os.access(folder / ".lock", os.W_OK)


def _idx_array(file: Path) -> np.ndarray:
    try:
        content = file.read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        if content[:3] != b"\0\0\x08":
            raise ValueError("not an IDX file of bytes")
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error, struct.error) as error:
        raise SetupError(f"Cannot read {file} ({error}). Delete it and fetch it again.") from error


def _refuse_twin(name: str, folder: Path, labels: np.ndarray) -> None:
    """The two sets have the same file names and shapes. Their first training labels tell them apart."""
    openings = {"mnist": [5, 0, 4, 1, 9, 2, 1, 3], "fashion_mnist": [9, 0, 0, 3, 0, 2, 7, 2]}
    for other, opening in openings.items():
        if other != name and labels[:8].tolist() == opening:
            raise SetupError(f"{folder} holds {other}, not {name}. Use data={other}, or another data.root.")


def _download(name: str, kind: Any, root: Path, allowed: bool, remedy: str) -> None:
    missing = f"data={name} is missing or incomplete in {root}"
    elsewhere = "or set data.root to a folder that has the files"
    if not allowed:
        raise SetupError(f"{missing}, and data.download is false. {remedy}, {elsewhere}.")
    with exclusively(root, "data.root"):
        say(f"Fetching {name} into {root}")
        # torchvision sets no time limit, and a cluster's firewall often answers with silence.
        patience = socket.getdefaulttimeout()
        socket.setdefaulttimeout(SILENCE_SECONDS)
        try:
            kind(str(root), download=True)
        except _DOWNLOAD_ERRORS as error:
            reason = " ".join(str(error).split())[:200]
            raise SetupError(
                f"{missing}, and the download failed ({reason}). {remedy}, {elsewhere}."
            ) from error
        finally:
            socket.setdefaulttimeout(patience)


def _converted(name: str, native: np.ndarray, form: Form, cache: Path) -> Pixels:
    count, channels, _, side = native.shape
    shape = (form.channels or channels, form.size or side, form.size or side)
    check_range(f"For {name}, data.size", shape[1], 1, 1024)  # more would only fill the disk
    form = replace(form, channels=shape[0], size=shape[1])
    original = Pixels(torch.from_numpy(native))
    if shape == native.shape[1:]:
        return original

    def images() -> Iterator[bytes]:
        for image in native:
            yield fitted(Image.fromarray(image[0] if channels == 1 else image.transpose(1, 2, 0)), form)

    def build(writer: PixelWriter) -> dict[str, Any]:
        writer.start(count, shape)
        for image in tracked(images(), count, "Resizing images"):
            writer.add(image)
        return {}

    if count * math.prod(shape) <= IN_MEMORY_BYTES:
        return Pixels(torch.frombuffer(bytearray().join(images()), dtype=torch.uint8).view(count, *shape))
    return cached(cache, [name, shape], original.digest(), build)[0]
