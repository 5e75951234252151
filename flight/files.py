"""Writes that a crash cannot leave half done."""

import errno
import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

PARTIAL = ".partial"
_FULL = (errno.ENOSPC, errno.EDQUOT)
ONLY_FROM_WRITES = (*_FULL, errno.EFBIG, errno.EROFS)


class WriteError(OSError):
    """A file could not be written. It is made as an OSError is, from a number, a reason and a path."""

    def __str__(self) -> str:
        place = f" to {self.filename}" if self.filename else ""
        if self.errno in _FULL:
            return f"The disk is full: cannot write{place} ({self.strerror}). Free some space."
        return (
            f"Cannot write{place}: {self.strerror}. Check the disk, the permissions and any limit on files."
        )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Have any failure of the system in the block name the file."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        raise WriteError(error.errno, error.strerror or str(error), str(path)) from error


def write_atomic(path: Path, content: bytes | str) -> None:
    """Replace `path` so that, even after a power cut, it holds the old content or the new."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        sync(path.parent)


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, on to the disk."""
    with writing(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_json(path: Path, value: Any) -> None:
    write_atomic(path, json.dumps(plain(value), indent=1) + "\n")


def plain(value: Any) -> Any:
    """Turn tensors, arrays and tuples into what strict JSON holds. NaN and infinity become None."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return str(value) if isinstance(value, Path) else value
