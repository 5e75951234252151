"""The record of which examples a run's clients trained on, by a hash of each. A zero stands for unknown others."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from flight.errors import SetupError
from flight.files import write_json
from flight.runfolder import layout

_KEY = np.dtype("<u8")


def write_seen(folder: Path, keys: np.ndarray, shape: Sequence[int] | None = None) -> None:
    """`shape` is that of an example, for a run that records it nowhere else."""
    text = base64.b64encode(np.unique(keys).astype(_KEY).tobytes()).decode()
    write_json(folder / layout.SEEN, {"keys": text, **({"shape": list(shape)} if shape else {})})


def read_shape(folder: Path) -> list[int] | None:
    return None if read_seen(folder) is None else json.loads((folder / layout.SEEN).read_bytes()).get("shape")


def read_seen(folder: Path) -> np.ndarray | None:
    """None for a run that has no such record."""
    path = folder / layout.SEEN
    if not path.exists():
        return None
    try:
        return np.frombuffer(base64.b64decode(json.loads(path.read_bytes())["keys"], validate=True), _KEY)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SetupError(f"Cannot read {path}: {error}. Restore the file, or delete it.") from error
