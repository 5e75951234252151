"""One writer at a time, also on a shared file system that has no locks.

The system drops the lock of a process that dies. Where it has no locks, a marker file stands in, which a kill
leaves behind and which another machine cannot tell from that of a living job.
"""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from flight.errors import SetupError

LEASE_SECONDS = 60.0  # a marker of `in_turn` that nobody has touched for so long is a dead job's
_QUIET_SECONDS = 2


class Taken(SetupError):
    """Another process holds the lock."""


def take(path: Path, refusal: str) -> BaseFileLock:
    """Lock at once, or refuse. Only the user may break a marker, as a suspended job could wake and write again.

    Args:
        path: The lock's file.
        refusal: The first sentence of the `Taken` that is raised if another process holds it.
    """
    lock = _new(path)
    try:
        lock.acquire(timeout=0)
    except Timeout as error:
        remedy = (
            f" If no such job is running on any machine, delete {path}: this file system has no locks, "
            "so a job that is killed leaves that file behind."
        )
        raise Taken(f"{refusal} Let it end, or set another output.{remedy * _is_marker(lock)}") from error
    return lock


@contextmanager
def in_turn(path: Path, waiting: str) -> Iterator[None]:
    """Wait for the lock, and print `waiting` if that takes long. It suits work that may be done twice.

    Args:
        path: The lock's file.
        waiting: A sentence that says whom this process is waiting for.
    """
    lock = _new(path)
    if marker := _is_marker(lock):
        waiting += (
            f" If it was killed, this job takes over in {LEASE_SECONDS:.0f} s, or once you delete {path}."
        )
    if not _acquired(lock):
        print(waiting, file=sys.stderr, flush=True)
        # The marker's age is measured here, since the clocks of two machines may differ.
        touched, since = _touched(path), time.monotonic()
        while not _acquired(lock):
            if touched != (touched := _touched(path)):
                since = time.monotonic()
            elif marker and time.monotonic() - since > LEASE_SECONDS:
                path.unlink(missing_ok=True)
    done = threading.Event()
    try:
        if marker:
            threading.Thread(target=_renew, args=(path, done), daemon=True).start()
        yield
    finally:
        done.set()
        lock.release()


def _new(path: Path) -> BaseFileLock:
    """filelock's own answer to a missing `flock` depends on its version, and on the system's error number."""
    return SoftFileLock(path) if _lacks_flock(path.parent) else FileLock(path)


def _is_marker(lock: BaseFileLock) -> bool:
    return isinstance(lock, SoftFileLock)


def _lacks_flock(folder: Path) -> bool:
    # A folder that takes no new file is left for the lock itself to report.
    with suppress(ImportError, OSError), tempfile.TemporaryFile(prefix=".", dir=folder) as probe:
        import fcntl  # which Windows lacks, as it has locks of its own

        try:
            fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return True
    return False


def _acquired(lock: BaseFileLock) -> bool:
    try:
        lock.acquire(timeout=_QUIET_SECONDS)
    except Timeout:
        return False
    return True


def _touched(path: Path) -> int | None:
    """Opening the file makes NFS ask its server, and not its cache."""
    with suppress(OSError), path.open("rb") as file:
        return os.fstat(file.fileno()).st_mtime_ns
    return None


def _renew(path: Path, done: threading.Event) -> None:
    while not done.wait(LEASE_SECONDS / 12):
        with suppress(OSError):
            os.utime(path)
