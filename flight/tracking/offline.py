"""Reads the files that W&B writes while offline, to learn which rounds they already hold."""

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
    """The records of every offline part in a run's `wandb` folder. A part that was cut short ends there."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("offline-run-*/run-*.wandb")):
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


def history(folder: Path) -> Iterator[dict[str, Any]]:
    for record in records(folder):
        if record.HasField("history"):
            yield {
                item.key or ".".join(item.nested_key): json.loads(item.value_json)
                for item in record.history.item
            }
