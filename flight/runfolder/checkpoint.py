"""Checkpoints: one file of server state, which lists the files of client state that belong to it.

`round-N.json` is written last and holds the format and the checksum of `round-N.safetensors`, so a checkpoint
either exists whole or not at all.
"""

import json
import warnings
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from flight.core import Weights
from flight.core.codec import decode, encode
from flight.core.store import ClientStore, Files
from flight.errors import RunError, SetupError
from flight.files import write_atomic, write_json
from flight.runfolder.layout import FORMAT, INITIAL

KEPT = 2


@dataclass
class Checkpoint:
    round: int
    weights: Weights
    callbacks: dict[str, dict[str, Any]]
    clients: Files
    initial: int  # checksum of the untrained module's tensors
    schedule_rounds: int
    stop_reason: str | None
    summary: dict[str, Any]
    identity: dict[str, Any]
    environment: dict[str, Any]
    # Version 0.1.0 wrote none of the following.
    owners: dict[str, str] | None = None  # under the name of each callback's state, a hash of its arguments
    idle_rounds: list[int] | None = None
    in_outline: bool = True  # whether `identity` has most objects by their name alone


class Checkpoints:
    """The `checkpoints` folder of one run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.clients = folder / "clients"
        self._initial = folder / INITIAL
        self._kept: dict[int, Files] = {}

    def save_initial(self, tensors: Mapping[str, Tensor]) -> int:
        write_atomic(self._initial, content := encode(tensors))
        return zlib.crc32(content)

    def load_initial(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        return decode(_verified(self._initial, checkpoint.initial))

    def save(self, checkpoint: Checkpoint) -> None:
        """The client files that it lists must be on disk already."""
        content = encode({**vars(checkpoint), "clients": json.dumps(checkpoint.clients)})
        write_atomic(self._path(checkpoint.round, "safetensors"), content)
        write_json(self._path(checkpoint.round, "json"), {"format": FORMAT, "checksum": zlib.crc32(content)})
        self._kept[checkpoint.round] = dict(checkpoint.clients)
        while len(self._kept) > KEPT:
            files = self._kept.pop(round := min(self._kept))
            self._remove(round)
            following, store = self._kept[min(self._kept)], self._store()
            for key, version in files.items():
                if following.get(key) != version:
                    store.path(key, version[0]).unlink(missing_ok=True)

    def newest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole, or None if none was ever written."""
        faults = []
        for round in self._rounds():
            try:
                checkpoint = self._read(round)
                _verified(self._initial, checkpoint.initial)
                store = self._store()
                for key, version in checkpoint.clients.items():
                    store.read(key, *version)
            except RunError as error:
                faults.append(str(error))
                continue
            if faults:
                warnings.warn(f"{' '.join(faults)} Going back to round {round}.", stacklevel=2)
            return checkpoint
        if faults:
            raise SetupError(
                f"No checkpoint in {self.folder} can be read. {' '.join(dict.fromkeys(faults))} "
                "Restore the files from a backup, or move the run folder away to start again."
            )
        return None

    def continue_from(self, checkpoint: Checkpoint | None) -> None:
        """Remove what an ended process left beyond this checkpoint."""
        self._kept = {} if checkpoint is None else {checkpoint.round: dict(checkpoint.clients)}
        for round in self._rounds():
            if checkpoint is not None and round < checkpoint.round and len(self._kept) < KEPT:
                try:
                    self._kept[round] = self._read(round).clients
                except RunError:
                    continue
        for round in set(self._rounds()) - self._kept.keys():
            self._remove(round)
        store = self._store()
        wanted = {
            store.path(key, version[0]) for files in self._kept.values() for key, version in files.items()
        }
        wanted.update(self._path(round, "safetensors") for round in self._kept)
        patterns = ("clients/*.safetensors", "round-*.safetensors")
        _unlink(path for pattern in patterns for path in self.folder.glob(pattern) if path not in wanted)

    def _read(self, round: int) -> Checkpoint:
        path = self._path(round, "json")
        try:
            manifest = json.loads(path.read_bytes())
            version = int(manifest["format"])
            checksum = manifest["checksum"] if version <= FORMAT else 0
        except (ValueError, KeyError, TypeError) as error:
            raise RunError(f"{path} is damaged.") from error
        if version > FORMAT:
            raise SetupError(
                f"{path} has format {version}, and this flight reads up to {FORMAT}. Upgrade flight."
            )
        fields = decode(_verified(self._path(round, "safetensors"), checksum))
        clients = {key: tuple(entry) for key, entry in json.loads(fields["clients"]).items()}
        return Checkpoint(**{**fields, "clients": clients})

    def _rounds(self) -> list[int]:
        names = (path.stem.removeprefix("round-") for path in self.folder.glob("round-*.json"))
        return sorted((int(name) for name in names if name.isdecimal()), reverse=True)

    def _remove(self, round: int) -> None:
        _unlink([self._path(round, "json"), self._path(round, "safetensors")])

    def _path(self, round: int, suffix: str) -> Path:
        return self.folder / f"round-{round:06d}.{suffix}"

    def _store(self) -> ClientStore:
        return ClientStore(self.clients, 0)


def _verified(path: Path, checksum: int) -> bytes:
    if not path.is_file() or zlib.crc32(content := path.read_bytes()) != checksum:
        raise RunError(f"{path} is missing or damaged.")
    return content


def _unlink(paths: Iterable[Path]) -> None:
    for path in list(paths):
        path.unlink(missing_ok=True)
