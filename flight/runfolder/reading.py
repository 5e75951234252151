"""Finding and reading run folders."""

import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from flight.errors import SetupError
from flight.runfolder import layout
from flight.runfolder.record import Record, Row, check_format, is_whole, make_record

RESULTS = {layout.SUMMARY, layout.METRICS}


def find_runs(*folders: str | os.PathLike[str]) -> tuple[list[Path], list[str]]:
    """The run folders in or below `folders`, each once, and notes on what was passed over."""
    if not folders:
        raise SetupError("Name at least one folder of runs.")
    runs: dict[Path, Path] = {}
    notes: list[str] = []
    for folder in (Path(name).expanduser() for name in folders):
        if not folder.is_dir():
            raise SetupError(f"{folder} is not a folder. Name a run's folder, or a folder above some runs.")
        found = list(_find(folder, notes))
        if not found:
            raise SetupError(f"{folder} holds no runs: no folder in it has a run's config.yaml.")
        for run in found:
            runs.setdefault(run.resolve(), run)
    return list(runs.values()), notes


def _find(root: Path, notes: list[str]) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise SetupError(f"Cannot search {error.filename}: {error.strerror}.")

    seen = set()
    for name, children, files in os.walk(root, onerror=refuse, followlinks=True):
        folder = Path(name)
        if folder.resolve() in seen:  # a link that leads back up would never end
            children.clear()
            continue
        seen.add(folder.resolve())
        children[:] = sorted(child for child in children if not child.startswith((".", "__MACOSX")))
        has_results = bool(RESULTS.intersection(files))
        if layout.CONFIG in files and (has_results or _is_unstarted(folder)):
            children[:] = [child for child in children if child not in (layout.CHECKPOINTS, layout.WANDB)]
            yield folder
        elif has_results:
            notes.append(f"{folder} is left out: it has results but no config.yaml.")


def _is_unstarted(folder: Path) -> bool:
    """Tell a run that was killed at its start from the config.yaml of Hydra, W&B or another tool."""
    try:
        config = _config(folder)
    except SetupError:
        return False
    return is_whole(config.get("seed")) and is_whole(config.get("rounds")) and "defaults" not in config


def read_run(folder: Path) -> Record:
    # The summary is read first: a run that finishes meanwhile then still counts as running.
    summary = _json(folder / layout.SUMMARY, absent={"status": "running"})
    check_format(str(folder), summary)
    rows = _rows(folder / layout.METRICS)
    return make_record(str(folder), _config(folder), summary, rows, read_evaluations(folder))


def read_evaluations(folder: Path) -> dict[str, Any]:
    return _json(folder / layout.EVALUATIONS, absent={})


def _config(folder: Path) -> dict[str, Any]:
    path = folder / layout.CONFIG
    try:
        config = yaml.safe_load(_bytes(path))
    except yaml.YAMLError as error:
        raise _damaged(path, " ".join(str(error).split())) from error
    if not isinstance(config, dict):
        raise _damaged(path, "it holds no settings")
    return config


def _json(path: Path, absent: dict[str, Any]) -> dict[str, Any]:
    if not path.exists():
        return absent
    try:
        content = json.loads(_bytes(path))
    except ValueError as error:
        raise _damaged(path, str(error)) from error
    if not isinstance(content, dict):
        raise _damaged(path, "it is not a JSON object")
    return content


def _rows(path: Path) -> dict[int, Row]:
    if not path.exists():
        return {}
    content = _bytes(path)
    lines = re.split("\r\n?|\n", content.decode(json.detect_encoding(content), errors="replace"))
    rows: dict[int, Row] = {}
    for index, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except ValueError as error:
            if index == len(lines):  # no newline follows, so the writer was killed or is still writing
                break
            raise _damaged(path, f"line {index} is not JSON") from error
        if not isinstance(row, dict) or not is_whole(row.get("round")):
            raise _damaged(path, f"line {index} names no round")
        # A round that was replayed after a restart replaces the first attempt. Interning keeps the
        # per-client keys of a long sweep from being stored once for every round.
        rows[int(row["round"])] = {sys.intern(key): value for key, value in row.items()}
    return rows


def _bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error


def _damaged(path: Path, reason: str) -> SetupError:
    return SetupError(f"{path} is damaged: {reason}. Restore the file, or move the run out of the way.")
