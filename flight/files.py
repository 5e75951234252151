"""Writes that a crash cannot leave half done."""

import errno
import json
import math
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PARTIAL = ".partial"
_FULL = (errno.ENOSPC, errno.EDQUOT)
ONLY_FROM_WRITES = (*_FULL, errno.EFBIG, errno.EROFS)
# How CIFS and some FUSE mounts say that they sync no folder.
_NO_FOLDER_SYNC = (errno.EBADF, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_REPLACE_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)  # seconds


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
    partial = partial_path(path)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            sync(partial)
            replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        sync(path.parent)


def partial_path(path: Path) -> Path:
    """A hidden name under which to write `path`, which no other writer has, on this machine or another."""
    return path.with_name(f".{path.name}.{_machine()}-{os.getpid()}-{uuid.uuid4().hex[:8]}{PARTIAL}")


def is_orphan(partial: Path) -> bool:
    """Whether the writer of a `partial_path` is known to have ended, as only its own machine can tell."""
    found = re.search(rf"\.{_machine()}-(\d{{1,9}})-\w+{PARTIAL}$", partial.name)
    try:
        if found and os.name == "posix":
            os.kill(int(found[1]), 0)  # which only asks
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _machine() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


def replace(source: Path, target: Path) -> None:
    """Windows and its network shares refuse this for as long as someone reads the target, so try for a moment."""
    for pause in _REPLACE_PAUSES:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)


def sync(path: Path) -> None:
    """Force a file on to the disk, or a folder's list of names where the file system can."""
    with writing(path):
        if not path.is_dir():
            _sync(os.open(path, os.O_RDWR))  # Windows syncs only for a writer
            return
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except PermissionError:  # Windows opens no folder
            return
        _sync(descriptor, tolerated=_NO_FOLDER_SYNC)


def _sync(descriptor: int, tolerated: tuple[int, ...] = ()) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in tolerated:
            raise
    finally:
        os.close(descriptor)


def free_space(folder: Path) -> float:
    """In bytes. Some network mounts report a disk of no size, and are given the benefit of the doubt."""
    usage = shutil.disk_usage(folder)
    return usage.free if usage.free or usage.total else math.inf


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
