"""Everything that is kept per client: on disk, behind a cache of bounded size."""

import re
import shutil
import tempfile
import weakref
import zlib
from collections import OrderedDict
from pathlib import Path
from typing import Any

from flight.core.codec import copy_to, count_bytes, decode, encode
from flight.errors import RunError, SetupError
from flight.files import sync

OWN = "own"  # the part that a client takes into its visits; callbacks name their own parts
_ENTRY_OVERHEAD = 1024  # so that entries without tensors fill the cache too


class ClientStore:
    """Nested plain data with tensors, keyed by client and part.

    A file carries the round in which its content was put, and is never changed in a later round. So a
    checkpoint is only a list of files, and state that did not change is not written again.
    """

    def __init__(self, folder: Path | None, cache_bytes: int) -> None:
        self._folder = folder
        self._limit = cache_bytes
        self._cache: OrderedDict[str, tuple[Any, int]] = OrderedDict()
        self._held = 0
        self._unwritten: dict[str, int] = {}
        self._unsynced: set[str] = set()
        self._temporary = folder is None
        self.files: dict[str, tuple[int, int]] = {}  # key: (round, checksum)
        self.round = 0

    def get(self, client: int, part: str = OWN) -> Any:
        """What was last put, on the CPU, or None. Treat it as read-only."""
        key = f"{client}.{part}"
        if key in self._cache:
            self._cache.move_to_end(key)
            return self._cache[key][0]
        if key not in self.files:
            return None
        value = decode(self.read(key, *self.files[key]))
        self._remember(key, value)
        return value

    def put(self, client: int, part: str, value: Any, *, copy: bool = True) -> None:
        """Keep a copy of `value`. With `copy=False` the caller gives up a contiguous CPU value instead."""
        if not re.fullmatch(r"\w+", part):
            raise SetupError(f"The store's part {part!r} names a file: use letters, digits and underscores.")
        key = f"{client}.{part}"
        self._unwritten[key] = self.round
        self._remember(key, copy_to(value, "cpu") if copy else value)

    def move_to(self, folder: Path) -> None:
        """Give a temporary store a lasting folder."""
        for key, (round, _) in self.files.items():
            folder.mkdir(parents=True, exist_ok=True)
            shutil.move(self.path(key, round), folder)
        self._folder, self._temporary = folder, False

    def reset(self, folder: Path, files: dict[str, tuple[int, int]]) -> None:
        """Forget everything, and hold a checkpoint's files instead."""
        self._cache.clear()
        self._unwritten.clear()
        self._unsynced.clear()
        self._folder, self._temporary, self._held, self.files = folder, False, 0, dict(files)

    def flush(self) -> None:
        """Put every change safely on disk."""
        for key in list(self._unwritten):
            self._write(key, self._cache[key][0])
        for key in self._unsynced:
            sync(self.path(key, self.files[key][0]))
        if self._unsynced:
            sync(self.folder)
        self._unsynced.clear()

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
        size = count_bytes(value) + _ENTRY_OVERHEAD
        self._held += size - self._cache.pop(key, (None, 0))[1]
        self._cache[key] = (value, size)
        while self._held > self._limit:
            oldest, (evicted, size) = next(iter(self._cache.items()))
            if oldest in self._unwritten:
                self._write(oldest, evicted)
            del self._cache[oldest]
            self._held -= size

    def _write(self, key: str, value: Any) -> None:
        round, content = self._unwritten[key], encode(value)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.path(key, round).write_bytes(content)
        if self._temporary and key in self.files and self.files[key][0] != round:
            self.path(key, self.files[key][0]).unlink()  # no checkpoint needs the older version
        self.files[key] = (round, zlib.crc32(content))
        self._unsynced.add(key)
        del self._unwritten[key]
