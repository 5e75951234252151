"""Everything that is kept per client: on disk, behind caches of bounded size in memory and on the device."""

import re
import shutil
import tempfile
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from flight.core.codec import copy_to, count_bytes, decode, pieces, tensors_in
from flight.errors import RunError, SetupError
from flight.files import sync, writing

OWN = "own"  # the part that a client takes into its visits; callbacks name their own parts
_ENTRY_OVERHEAD = 1024  # so that entries without tensors fill the cache too
Files = dict[str, tuple[int, int]]  # key: (round, checksum)


class _Cache:
    """Values by key, from the one used longest ago."""

    def __init__(self, limit: int) -> None:
        self.limit, self.held = limit, 0
        self.entries: OrderedDict[str, tuple[Any, int]] = OrderedDict()

    def add(self, key: str, value: Any) -> None:
        self.entries[key] = (value, size := count_bytes(value) + _ENTRY_OVERHEAD)
        self.held += size

    def drop(self, key: str) -> None:
        self.held -= self.entries.pop(key, (None, 0))[1]

    def overflow(self) -> Iterator[tuple[str, Any]]:
        """What no longer fits. Each entry leaves only once the caller has put it somewhere else."""
        while self.held > self.limit:
            key, (value, _) = next(iter(self.entries.items()))
            yield key, value
            self.drop(key)


class ClientStore:
    """Nested plain data with tensors, keyed by client and part.

    A file carries the round in which its content was put, and is never changed in a later round. So a
    checkpoint is only a list of files, and state that did not change is not written again.
    """

    def __init__(self, folder: Path | None, cache_bytes: int, device_bytes: int = 0) -> None:
        self._folder = folder
        self._memory, self._device = _Cache(cache_bytes), _Cache(device_bytes)
        self._unwritten: dict[str, int] = {}
        self._unsynced: set[str] = set()
        self._flushing: dict[str, Any] = {}  # values that another thread is writing
        self._temporary = folder is None
        self.files: Files = {}
        self.round = 0
        self.own_changes = 0  # how often any client's own part was put or removed

    def get(self, client: int, part: str = OWN) -> Any:
        """What was last put, on the CPU, or None. Treat it as read-only."""
        value = self.held(client, part)
        being_written = value is self._flushing.get(
            f"{client}.{part}"
        )  # a caller may change it and put it back
        return copy_to(value, "cpu") if being_written or _on_device(value) else value

    def held(self, client: int, part: str = OWN) -> Any:
        """Like `get`, but what lies on the device stays there."""
        key = f"{client}.{part}"
        for cache in (self._device, self._memory):
            if key in cache.entries:
                cache.entries.move_to_end(key)
                return cache.entries[key][0]
        if key in self._flushing or key not in self.files:
            return self._flushing.get(key)
        value = decode(self.read(key, *self.files[key]))
        self._remember(key, value)
        return value

    def put(self, client: int, part: str, value: Any, *, copy: bool = True) -> None:
        """Keep a copy of `value`. With `copy=False` the caller gives up a contiguous value, on any device."""
        if not re.fullmatch(r"\w+", part):
            raise SetupError(f"The store's part {part!r} names a file: use letters, digits and underscores.")
        key = f"{client}.{part}"
        self._unwritten[key] = self.round
        self.own_changes += part == OWN
        self._remember(key, copy_to(value, "cpu") if copy else value)

    def remove(self, client: int, part: str) -> None:
        """Forget what was put. Its file goes once no checkpoint lists it."""
        key = f"{client}.{part}"
        self.own_changes += part == OWN
        self._device.drop(key)
        self._memory.drop(key)
        self._unwritten.pop(key, None)
        self._flushing.pop(key, None)
        self._unsynced.discard(key)
        if (version := self.files.pop(key, None)) and (self._temporary or version[0] == self.round):
            self.path(key, version[0]).unlink()

    def move_to(self, folder: Path) -> None:
        """Give a temporary store a lasting folder."""
        for key, (round, _) in self.files.items():
            folder.mkdir(parents=True, exist_ok=True)
            shutil.move(self.path(key, round), folder)
        self._folder, self._temporary = folder, False

    def reset(self, folder: Path, files: Files, round: int) -> None:
        """Forget everything, and hold the files of that round's checkpoint instead."""
        self._memory, self._device = _Cache(self._memory.limit), _Cache(self._device.limit)
        self._unwritten.clear()
        self._unsynced.clear()
        self._folder, self._temporary, self.files, self.round = folder, False, dict(files), round + 1

    def begin_flush(self) -> Callable[[], Files]:
        """Close the round. The function returned puts it safely on disk and lists all its files.

        It may run in another thread while the store serves the next round. Give its result to `end_flush`.
        """
        rounds, unsynced, files = self._unwritten, self._unsynced, dict(self.files)
        self._flushing = {
            key: (self._device.entries.get(key) or self._memory.entries[key])[0] for key in rounds
        }
        self._unwritten, self._unsynced, values = {}, set(), dict(self._flushing)
        self.round += 1

        def flush() -> Files:
            for key, round in rounds.items():
                files[key] = (round, self._write_file(key, round, values.pop(key)))
            for key in (changed := unsynced | rounds.keys()):
                sync(self.path(key, files[key][0]))
            if changed:
                sync(self.folder)
            return files

        return flush

    def end_flush(self, files: Files) -> None:
        self.files.update({key: files[key] for key in self._flushing})
        self._flushing = {}

    @property
    def folder(self) -> Path:
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="flight-clients-"))
            weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        return self._folder

    def path(self, key: str, round: int) -> Path:
        return self.folder / f"{key}.{round}.safetensors"

    def read(self, key: str, round: int, checksum: int) -> bytes:
        path = self.path(key, round)
        if not path.is_file() or zlib.crc32(content := path.read_bytes()) != checksum:
            raise RunError(f"The client state {path} is missing or damaged.")
        return content

    def _remember(self, key: str, value: Any) -> None:
        self._device.drop(key)
        self._memory.drop(key)
        (self._device if _on_device(value) else self._memory).add(key, value)
        for oldest, evicted in self._device.overflow():
            self._memory.add(oldest, copy_to(evicted, "cpu"))
        for oldest, evicted in self._memory.overflow():
            if oldest in self._unwritten:
                self._write(oldest, evicted)

    def _write(self, key: str, value: Any) -> None:
        round = self._unwritten[key]
        checksum = self._write_file(key, round, value)
        if self._temporary and key in self.files and self.files[key][0] != round:
            self.path(key, self.files[key][0]).unlink()  # no checkpoint needs the older version
        self.files[key] = (round, checksum)
        self._unsynced.add(key)
        self._flushing.pop(key, None)
        del self._unwritten[key]

    def _write_file(self, key: str, round: int, value: Any) -> int:
        content, checksum = pieces(value), 0
        with writing(path := self.path(key, round)):
            self.folder.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                for piece in content:
                    file.write(piece)
                    checksum = zlib.crc32(piece, checksum)
        return checksum


def _on_device(value: Any) -> bool:
    return not all(tensor.is_cpu for tensor in tensors_in(value))
