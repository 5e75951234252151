"""Replacing a stored run, which waits in a hidden folder for as long as the new one may be refused."""

import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from flight.core import signals
from flight.errors import SetupError
from flight.files import PARTIAL
from flight.runfolder import layout
from flight.runfolder.folder import evaluations_held

# The summary leaves first and comes back last. While the folder has none, no new run has begun in it.
_NAMES = (
    layout.SUMMARY,
    layout.LOGGERS,
    *{*layout.PROTECTED, layout.CONFIG, layout.METRICS, layout.PICTURES, layout.WANDB} - {layout.SUMMARY},
)
# What flight writes in those of its folders in which users also keep files.
_WRITTEN = {
    layout.CHECKPOINTS: r"(initial|round-\d+|clients/[^/]+)\.safetensors|round-\d+\.json",
    layout.CLIENT_MODELS: r"\d+\.safetensors",
    layout.ENCODERS: r"round-\d+(/\d+)?\.safetensors",
    layout.PICTURES: r".+/\d+\.png",
}


@contextmanager
def replacing(folder: Path) -> Iterator[Callable[[], None]]:
    """Clear a claimed folder of its run, and give the function that deletes that run for good.

    Until it is called, the run comes back if the block ends in a refusal, or before a new run has begun.
    Files that flight did not write stay where they are.
    """
    aside, may_return = folder / layout.REPLACED, False

    def drop() -> None:
        nonlocal may_return
        may_return = False
        discard_replaced(folder)

    try:
        with signals.deferred(), evaluations_held(folder):
            for name in filter(lambda name: _exists(folder / name), _NAMES):
                aside.mkdir(exist_ok=True)
                (folder / name).rename(aside / name)
        may_return = True
        yield drop
    except SetupError:
        with signals.deferred():
            for name in reversed(_NAMES) if may_return else ():
                _remove(folder / name)
        raise
    finally:
        with signals.deferred():
            recover(folder)
            discard_replaced(folder)


def recover(folder: Path) -> None:
    """Bring back a run that was set aside for one that never began."""
    aside = folder / layout.REPLACED
    if aside.exists() and not _has_begun(folder):
        for name in filter(lambda name: _exists(aside / name), reversed(_NAMES)):
            (aside / name).rename(folder / name)
        aside.rmdir()


def discard_replaced(folder: Path) -> None:
    try:
        _return_others(folder)
        _remove(folder / layout.REPLACED)
    except OSError as error:
        warnings.warn(
            f"Part of the replaced run cannot be deleted ({error}). Remove it yourself.", stacklevel=2
        )


def _return_others(folder: Path) -> None:
    """Bring back the files that were set aside with the run's own, but that flight did not write."""
    for name, written in _WRITTEN.items():
        aside = folder / layout.REPLACED / name
        for path in [] if aside.is_symlink() else list(aside.rglob("*")):
            place = path.relative_to(aside)
            partial = path.name.startswith(".") and path.name.endswith(PARTIAL)
            if (
                partial
                or re.fullmatch(written, place.as_posix())
                or (path.is_dir() and not path.is_symlink())
            ):
                continue
            if not _exists(target := folder / name / place):
                target.parent.mkdir(parents=True, exist_ok=True)
                path.rename(target)


def _has_begun(folder: Path) -> bool:
    return (folder / layout.SUMMARY).exists()


def _exists(path: Path) -> bool:
    return path.is_symlink() or path.exists()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
