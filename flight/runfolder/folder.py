"""The run folder: who may write to it, and its config, metrics and summary."""

import json
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from flight import __version__
from flight.core import Run, locks
from flight.errors import SetupError
from flight.files import PARTIAL, plain, write_atomic, write_json, writing
from flight.metrics import headline
from flight.runfolder import layout

HEADLINES = ("val/top1", "test/top1", "knn/top1")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder for one writer."""
    if folder.exists() and not folder.is_dir():
        raise SetupError(f"output={folder} is a file. Name a folder.")
    is_new = not folder.exists()
    others = [] if is_new else sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    if others and not holds_run(folder) and not holds_run(folder / layout.REPLACED):
        raise SetupError(
            f"output={folder} is not a run folder, and holds other files ({', '.join(others[:3])}). "
            "They were left as they are. Name a new or an empty folder."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = locks.take(folder / layout.LOCK, f"Another process is writing to {folder}.")
    except OSError as error:
        raise SetupError(
            f"Cannot write to output={folder}: {error.strerror}. Name another folder."
        ) from error
    try:
        yield
    finally:
        if refused := is_new and os.listdir(folder) == [layout.LOCK]:
            with suppress(OSError):  # Windows deletes no open file, and filelock does so on release there
                (folder / layout.LOCK).unlink()
        lock.release()
        if refused:
            with suppress(OSError):
                folder.rmdir()


def holds_run(folder: Path) -> bool:
    """Whether flight has written a run to the folder."""
    written = read_summary(folder).get("versions")
    signed = isinstance(written, dict) and "flight" in written
    return signed or (folder / layout.CHECKPOINTS / layout.INITIAL).exists()


@contextmanager
def evaluations_held(folder: Path) -> Iterator[None]:
    """Keep `flight evaluate` from writing to the folder. It raises `locks.Taken` if that is being done."""
    with ExitStack() as stack:
        if (path := folder / layout.EVALUATIONS_LOCK).exists():
            stack.callback(locks.take(path, f"An evaluation is writing to {folder}.").release)
        yield


def sweep(folder: Path) -> None:
    """Remove from a claimed folder the files that a kill has left half written."""
    pattern = f".*{PARTIAL}"
    places = (layout.CHECKPOINTS, layout.CLIENT_MODELS, layout.ENCODERS, layout.PICTURES, layout.WANDB)
    found = [*folder.glob(pattern), *(path for place in places for path in (folder / place).rglob(pattern))]
    for path in filter(Path.is_file, found):
        of_evaluation = path.name.startswith(f".{layout.EVALUATIONS}.")
        with suppress(locks.Taken), evaluations_held(folder) if of_evaluation else nullcontext():
            path.unlink(missing_ok=True)


def read_summary(folder: Path) -> dict[str, Any]:
    """The summary, or nothing if it is absent or damaged: a run writes it anew from its checkpoint."""
    try:
        summary = json.loads((folder / layout.SUMMARY).read_bytes())
    except (OSError, ValueError):
        return {}
    return summary if isinstance(summary, dict) else {}


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    write_atomic(folder / layout.CONFIG, yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))


def count_rows(folder: Path) -> int:
    path = folder / layout.METRICS
    return path.read_bytes().count(b"\n") if path.exists() else 0


def read_rows(folder: Path, last: int) -> list[dict[str, Any]]:
    """The rows of rounds 0 to `last`. Later ones belong to no checkpoint."""
    path = folder / layout.METRICS
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines()[: last + 1]]
        if [row["round"] for row in rows] == list(range(last + 1)):
            return rows
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise SetupError(
        f"{path} should hold rounds 0 to {last}, one on each line, and does not. "
        "Restore it from a backup, or move the run folder away to start again."
    )


def write_rows(folder: Path, rows: list[dict[str, Any]]) -> None:
    write_atomic(folder / layout.METRICS, "".join(map(_line, rows)))


def append_row(folder: Path, row: dict[str, Any]) -> None:
    with writing(path := folder / layout.METRICS), path.open("ab") as file:
        file.write(_line(row).encode())
        file.flush()
        os.fsync(file.fileno())


def _line(row: dict[str, Any]) -> str:
    return json.dumps(plain(row), allow_nan=False) + "\n"


def write_summary(folder: Path, run: Run, error: str | None = None) -> None:
    write_json(folder / layout.SUMMARY, summary_of(run, error))


def summary_of(run: Run, error: str | None = None) -> dict[str, Any]:
    last = run.rows[-1] if run.rows else {}
    summary = {
        "format": layout.FORMAT,
        "status": run.status,
        "round": last.get("round"),
        "rounds": run.plan.rounds,
        "last": {key: value for key, value in last.items() if not key.startswith("client/")},
        "best": _best(run.rows),
        "stop_reason": run.stop_reason,
        "error": error,
        **run.idleness(),
        **run.summary,
        "versions": versions(),
    }
    return plain(summary)


def _best(rows: list[dict[str, Any]]) -> dict[str, Any] | None:
    for metric in HEADLINES:
        if (scored := [row for row in rows if row.get(metric) is not None]) and headline(
            [metric], scored[-1]
        ):
            row = max(scored, key=lambda row: row[metric])
            return {"metric": metric, "value": row[metric], "round": row["round"]}
    return None


@cache
def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "torchvision", "lightning", "numpy")}
    return {"flight": __version__, "python": platform.python_version(), **libraries}
