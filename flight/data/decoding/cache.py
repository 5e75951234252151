"""Decoded images on disk: written once, by one job, and memory-mapped by all."""

import hashlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import PIL

from flight.core import locks
from flight.data.checks import as_path
from flight.data.pixels import Pixels
from flight.errors import SetupError
from flight.files import PARTIAL, free_space, is_orphan, partial_path, replace, sync, write_atomic

# Raise this whenever the same file and settings would decode to other pixels.
FORMAT = 1
# A job may still be reading an older version of a source, so none is removed at once.
STALE_SECONDS = 7 * 24 * 3600
# Some file systems lock within each node only, so an unfinished file may be that of a job at work elsewhere.
ABANDONED_SECONDS = 3600


def cache_folder(cache: object) -> Path:
    if cache is not None:
        return as_path("data.cache", cache)
    return as_path("FLIGHT_CACHE", os.environ.get("FLIGHT_CACHE") or "~/.cache/flight")


class PixelWriter:
    """Takes images in order. Plain writes, unlike writes to a map, report a full disk as an error."""

    def __init__(self, file: BinaryIO, folder: Path) -> None:
        self._file, self._folder = file, folder
        self.digest = hashlib.sha256()
        self.count = 0
        self.shape: tuple[int, ...] = ()

    def start(self, count: int, shape: tuple[int, int, int]) -> None:
        """Make ready for up to `count` images, and forget any that were written."""
        self._file.seek(0)
        self._file.truncate()
        self.digest, self.count, self.shape = hashlib.sha256(), 0, shape
        needed, free = count * math.prod(shape), free_space(self._folder)
        if needed > free:
            raise SetupError(
                f"{count} images of {shape[1]} px need {needed / 1e9:.1f} GB in {self._folder}, which has "
                f"{free / 1e9:.1f} GB free. Lower data.size, or set data.cache to a larger disk."
            )

    def add(self, pixels: bytes) -> None:
        self._file.write(pixels)
        self.digest.update(pixels)
        self.count += 1


def cached(
    cache: Path, identity: object, version: str, build: Callable[[PixelWriter], dict[str, Any]]
) -> tuple[Pixels, dict[str, Any]]:
    """The pixels that `build` writes and the facts that it returns, from the cache if they are there.

    `identity` says which source this is and how it is decoded; `version` changes when its content does.
    """
    folder = cache / "images" / _key(identity)
    entry = folder / _key([FORMAT, PIL.__version__, version])
    if (found := _read(entry)) is not None:
        _remove_partials(folder)
        return found
    with exclusively(folder):
        if (found := _read(entry)) is None:
            _prune(folder)
            _write(entry, build)
            found = _read(entry)
    if found is None:
        raise SetupError(f"{entry} vanished as it was written. Set data.cache to another folder.")
    return found


@contextmanager
def exclusively(folder: Path, setting: str = "data.cache") -> Iterator[None]:
    """Be the only writer in `folder`, after waiting for any other."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locks.in_turn(folder / ".lock", f"Waiting for another job that is preparing {folder}."):
            yield
    except OSError as error:
        raise SetupError(
            f"Cannot write to {folder} ({error.strerror or error}). Set {setting} to a folder with room."
        ) from error


def _key(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def _read(entry: Path) -> tuple[Pixels, dict[str, Any]] | None:
    """An entry that is absent or damaged reads as None, and is built again."""
    try:
        index = json.loads(entry.with_suffix(".json").read_bytes())
        found = (
            Pixels.mapped(entry.with_suffix(".pixels"), tuple(index["shape"]), index["digest"]),
            index["facts"],
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with suppress(OSError):  # a shared cache may be read-only
        os.utime(entry.with_suffix(".json"))
    return found


def _write(entry: Path, build: Callable[[PixelWriter], dict[str, Any]]) -> None:
    partial = partial_path(pixels := entry.with_suffix(".pixels"))
    try:
        with partial.open("wb") as file:
            writer = PixelWriter(file, entry.parent)
            facts = build(writer)
        sync(partial)
        if _read(entry) is not None:  # another node was faster, and has its file mapped
            return
        replace(partial, pixels)
    finally:
        partial.unlink(missing_ok=True)
    index = {"shape": [writer.count, *writer.shape], "digest": writer.digest.hexdigest(), "facts": facts}
    write_atomic(entry.with_suffix(".json"), json.dumps(index))


def _prune(folder: Path) -> None:
    """Remove what killed jobs left, and versions of this source that nobody has opened for a week."""
    _remove_partials(folder)
    for pixels in folder.glob("*.pixels"):
        index = pixels.with_suffix(".json")
        # Another node may have removed it, and Windows keeps it for a job that has it mapped.
        with suppress(OSError):
            if _age(index) > STALE_SECONDS if index.exists() else _age(pixels) > ABANDONED_SECONDS:
                pixels.unlink()
                index.unlink()


def _remove_partials(folder: Path) -> None:
    for partial in folder.glob(f"*{PARTIAL}"):
        with suppress(OSError):  # its writer has just finished, or the cache is read-only
            if is_orphan(partial) or _age(partial) > ABANDONED_SECONDS:
                partial.unlink()


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime
