"""Reads the parts that W&B writes in a run's `wandb` folder, to learn what they already hold."""

import json
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_FILE_HEADER = 7
_BLOCK = 32768
_FRAGMENT = struct.Struct("<IHB")  # checksum, length, kind
_ENDS_RECORD = (1, 4)


def records(folder: Path) -> Iterator[Any]:
    """The records of every offline part."""
    for path in sorted(folder.glob("offline-run-*/run-*.wandb")):
        yield from _read(path)


def history(folder: Path) -> Iterator[dict[str, Any]]:
    """The rows of every offline part."""
    return _rows(records(folder))


def rounds(folder: Path, id: str) -> set[int]:
    """The rounds of a W&B run that `wandb sync` has uploaded, or will upload with its offline parts."""
    parts = (path for path in _parts(folder, id) if _is_offline(path) or _is_synced(path))
    return {row["round"] for path in parts for row in _rows(_read(path)) if "round" in row}


def start(folder: Path, id: str) -> Any:
    """The record that opened a W&B run's first part, or None."""
    return next(
        (each.run for path in _parts(folder, id) for each in _read(path) if each.HasField("run")), None
    )


def awaits_sync(folder: Path, id: str) -> bool:
    return any(_is_offline(path) and not _is_synced(path) for path in _parts(folder, id))


def has_been_online(folder: Path, id: str) -> bool:
    return not all(map(_is_offline, _parts(folder, id)))


def _parts(folder: Path, id: str) -> list[Path]:
    return sorted(folder.glob(f"*run-*/run-{id}.wandb"))


def _is_offline(path: Path) -> bool:
    return path.parent.name.startswith("offline-")


def _is_synced(path: Path) -> bool:
    return path.with_suffix(".wandb.synced").exists()


def _read(path: Path) -> Iterator[Any]:
    """A part's records. One that was cut short ends there."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, position, record = path.read_bytes(), _FILE_HEADER, b""
    while position + _FRAGMENT.size <= len(content):
        if (room := _BLOCK - position % _BLOCK) < _FRAGMENT.size:
            position += room
            continue
        checksum, length, kind = _FRAGMENT.unpack_from(content, position)
        position += _FRAGMENT.size + length
        body = content[position - length : position]
        if checksum != zlib.crc32(body, zlib.crc32(bytes([kind]))):
            break
        record += body
        if kind in _ENDS_RECORD:
            yield Record.FromString(record)
            record = b""


def _rows(records: Iterator[Any]) -> Iterator[dict[str, Any]]:
    for record in records:
        if record.HasField("history"):
            items = record.history.item
            yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
