"""Decoding many files into the cache, in parallel and in bounded memory."""

import errno
import hashlib
import io
import os
import stat
import warnings
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from PIL import Image, ImageFile, UnidentifiedImageError

from flight.data.checks import printable
from flight.data.decoding.cache import PixelWriter, cached
from flight.data.decoding.decode import MAX_PIXELS, Decoded, Span, decode, known_formats
from flight.data.decoding.forms import Form
from flight.data.pixels import Pixels
from flight.data.progress import tracked
from flight.errors import SetupError

LARGEST_OWN_SIZE = 128
DEFAULT_SIZE = 64
MAX_THREADS = 8
MISSING, NO_FILE = "the file is missing", "not a file"
_SMALL_FILE_BYTES = 2**20
_LASTING_ERRORS = (
    None,
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EACCES,
    errno.EINVAL,
    errno.ELOOP,
    errno.ENAMETOOLONG,
)


def ingest(base: Path, files: list[str], form: Form, cache: Path) -> tuple[Pixels, dict[str, Any]]:
    """The pixels of the readable files, in order, and these facts:

    `unreadable` pairs the index of each other file with the reason. `hashes` has one for each image.
    `spans` holds the extremes of deep images, for each range that scaled some. `multi_frame` and
    `resized` are counts.
    """
    paths = [os.path.join(base, file) for file in files]
    form = replace(form, channels=form.channels or 3)

    def build(writer: PixelWriter) -> dict[str, Any]:
        with _strict_pillow():
            # Trying the first image's size, and starting again at the first other one, spares a pass.
            own = None if form.size else _own_size(paths, form)
            facts = _write(writer, paths, replace(form, size=own), only_own=True) if own else None
            return facts or _write(writer, paths, replace(form, size=form.size or DEFAULT_SIZE)) or {}

    return cached(cache, [str(base), asdict(form)], version_of(paths), build)


def version_of(paths: list[str]) -> str:
    """The time of the last status change catches a replacement that keeps the size and the date."""
    digest = hashlib.sha256()
    for path in paths:
        try:
            status = os.stat(path)
            stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        except (OSError, ValueError):  # the locale may be unable to spell the name
            stamp = "absent"
        digest.update(f"{path}\0{stamp}\0".encode(errors="surrogatepass"))
    return digest.hexdigest()


def _own_size(paths: list[str], form: Form) -> int | None:
    formats = known_formats()
    for path in paths:
        if isinstance(image := _read(path, replace(form, size=1), formats), Decoded):
            width, height = image.original_size
            return width if width == height <= LARGEST_OWN_SIZE else None
    return None


def _write(
    writer: PixelWriter, paths: list[str], form: Form, only_own: bool = False
) -> dict[str, Any] | None:
    assert form.size is not None
    assert form.channels is not None
    writer.start(len(paths), (form.channels, form.size, form.size))
    facts: dict[str, Any] = {"unreadable": [], "hashes": [], "multi_frame": 0, "resized": 0}
    spans: dict[float, Span] = {}
    with (
        closing(_read_all(paths, form)) as images,
        closing(tracked(images, len(paths), "Decoding images")) as shown,
    ):
        for index, image in enumerate(shown):
            if isinstance(image, str):
                facts["unreadable"].append([index, image])
                continue
            if image.original_size != (form.size, form.size):
                if only_own:
                    return None
                facts["resized"] += 1
            writer.add(image.pixels)
            facts["hashes"].append(hashlib.sha256(image.pixels).hexdigest()[:16])
            facts["multi_frame"] += image.has_more_frames
            if span := image.span:
                known = spans.setdefault(span.white, span)
                spans[span.white] = span._replace(
                    least=min(span.least, known.least), most=max(span.most, known.most)
                )
    return {**facts, "spans": list(spans.values())}


def _read_all(paths: list[str], form: Form) -> Generator[Decoded | str, None, None]:
    """Pillow decodes and resizes outside the interpreter's lock, so threads serve, and need no fork."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, MAX_THREADS)
    step = max(1, min(32, len(paths) // (4 * threads), 2**20 // (form.size or 1) ** 2))
    formats = known_formats()

    def read(chunk: list[str]) -> list[Decoded | str]:
        return [_read(path, form, formats) for path in chunk]

    pending: deque[Future[list[Decoded | str]]] = deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for start in range(0, len(paths), step):
            pending.append(pool.submit(read, paths[start : start + step]))
            if len(pending) > 2 * threads:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _read(path: str, form: Form, formats: list[str]) -> Decoded | str:
    """The image, or why the file gives none."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return NO_FILE
        if not status.st_size:
            return "the file is empty"
        with open(path, "rb") as file:
            return decode(
                io.BytesIO(file.read()) if status.st_size < _SMALL_FILE_BYTES else file, form, formats
            )
    except FileNotFoundError:
        return MISSING
    except UnidentifiedImageError:
        return "not an image of a supported type"
    except Image.DecompressionBombError:
        return f"more than the limit of {MAX_PIXELS:,} pixels"
    except Exception as error:  # Pillow's readers raise many kinds
        # A fault of the machine must not be remembered as a fault of the file.
        if isinstance(error, MemoryError) or getattr(error, "errno", None) not in _LASTING_ERRORS:
            raise SetupError(
                f"Reading {printable(path)} failed ({error!r}). Check the disk and memory, then try again."
            ) from error
        return getattr(error, "strerror", None) or str(error) or type(error).__name__


@contextmanager
def _strict_pillow() -> Iterator[None]:
    """Other libraries tell Pillow to fill in cut files. Its warnings are about metadata, or its own limit."""
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = lenient
