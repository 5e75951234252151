"""Gives a run's rows to Lightning's loggers, each value once, however often the run is restarted."""

import json
import math
import secrets
import time
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakSet

from flight.core import Callback, Run
from flight.errors import SetupError
from flight.files import write_json
from flight.runfolder import layout
from flight.tracking.wandb import MOST_CLIENTS

MARK = ".flight-run"  # in a logger's folder: the id of the run whose rows it holds
_unversioned: WeakSet[Any] = WeakSet()  # loggers that came without a version, and so get one for each run


def check_loggers(loggers: Sequence[Any]) -> list[Any]:
    loggers = list(loggers)
    for index, logger in enumerate(loggers):
        if not _is_a(logger, "Logger"):
            raise SetupError(
                f"loggers[{index}] is a {type(logger).__name__}: give a logger from lightning.pytorch.loggers or "
                "pytorch_lightning.loggers. flight's own trackers go in `callbacks`."
            )
        if any(logger is other for other in loggers[:index]):
            raise SetupError(f"loggers[{index}] is listed twice, and would get each row twice. List it once.")
    return loggers


class Loggers(Callback):
    """Keeps, in the run folder, a note of what each logger has been given."""

    row_may_wait = True

    def __init__(self, loggers: Sequence[Any]) -> None:
        self._loggers = loggers
        self._feeds: list[_Feed] = []

    def on_fit_start(self, run: Run) -> None:
        self._find(run)
        self._open(run)

    def on_row(self, row: Mapping[str, Any], run: Run) -> None:
        for feed in self._feeds:
            self._give(feed, [row], run)

    def on_fit_end(self, run: Run) -> None:
        for feed in self._feeds:
            feed.logger.finalize("success" if run.status == "finished" else "failed")

    def catch_up(self, run: Run) -> None:
        """Give a finished run's rows to the loggers that lack them, and leave the others' files alone."""
        self._find(run)
        self._feeds = [feed for feed in self._feeds if not feed.is_complete(run)]
        self._open(run)
        self.on_fit_end(run)

    def _find(self, run: Run) -> None:
        self._path = path = run.folder / layout.LOGGERS if run.folder and self._loggers else None
        new: dict[str, Any] = {"id": secrets.token_hex(8), "loggers": {}}
        self._notes: dict[str, Any] = json.loads(path.read_bytes()) if path and path.exists() else new
        seen: Counter[str] = Counter()
        for logger in self._loggers:
            kind = next((kind for name, kind in _KINDS.items() if _is_a(logger, name)), _Feed)
            seen[name := kind.name_of(logger)] += 1
            note = self._notes["loggers"].setdefault(f"{name} {seen[name]}", _nothing())
            self._feeds.append(kind(logger, note, self._notes["id"]))

    def _open(self, run: Run) -> None:
        for feed in self._feeds:
            feed.open()
            self._save()
            self._give(
                feed, run.rows[:-1] if run.lacks_last_scores else run.rows, run
            )  # that one comes again

    def _give(self, feed: "_Feed", rows: Sequence[Mapping[str, Any]], run: Run) -> None:
        try:
            for row in rows:
                feed.log(row["round"], _numbers(row, of_clients=run.plan.clients <= MOST_CLIENTS))
        finally:
            feed.logger.save()
            self._save()

    def _save(self) -> None:
        if self._path is not None:
            write_json(self._path, self._notes)


class _Feed:
    """Any logger. Its `note` has the last round that it was given, and the keys of that round."""

    def __init__(self, logger: Any, note: dict[str, Any], run_id: str) -> None:
        self.logger, self.note, self.run_id = logger, note, run_id

    @staticmethod
    def name_of(logger: Any) -> str:
        return type(logger).__name__

    def is_complete(self, run: Run) -> bool:
        return self.note["round"] == len(run.rows) - 1

    def open(self) -> None:
        """Make the logger ready for the rows that its note lacks."""

    def log(self, round: int, numbers: dict[str, float]) -> None:
        """A last round may come again with its scores."""
        had = set(self.note["keys"] if round == self.note["round"] else ())
        new = {key: value for key, value in numbers.items() if key not in had}
        if new and round >= self.note["round"]:
            self.logger.log_metrics(new, step=round)
            self.note.update(round=round, keys=list(numbers))


class _InFolder(_Feed):
    """A logger that would choose a new version's folder at each start. It is led back to the run's own."""

    def __init__(self, logger: Any, note: dict[str, Any], run_id: str) -> None:
        super().__init__(logger, note, run_id)
        if logger._version is None:
            _unversioned.add(logger)
        if logger in _unversioned:
            logger._version, logger._experiment = note.get("version"), None
            if logger._version is not None and self._holder() != run_id:
                logger._version = None
        if logger._version is None or logger._version != note.get("version") or self._holder() != run_id:
            note.update(_nothing())

    @staticmethod
    def name_of(logger: Any) -> str:
        return f"{type(logger).__name__} {logger.root_dir}"

    def open(self) -> None:
        logger = self.logger
        try:
            self._open_writer()
            logger._fs.pipe_file(f"{logger.log_dir}/{MARK}", self.run_id.encode())
        except OSError as error:
            raise SetupError(
                f"{type(logger).__name__} cannot write to {logger.root_dir} ({error}). Give it another folder."
            ) from error
        self.note["version"] = logger.version

    def _holder(self) -> str | None:
        files, mark = self.logger._fs, f"{self.logger.log_dir}/{MARK}"
        return files.cat_file(mark).decode() if files.isfile(mark) else None

    def _open_writer(self) -> None:
        raise NotImplementedError


class _CSV(_InFolder):
    """A new writer deletes the file that it finds, so it is given all the rows again."""

    def _open_writer(self) -> None:
        self.note.update(_nothing())
        with warnings.catch_warnings():
            if (holder := self._holder()) is not None:
                self.logger._experiment = None
            if holder == self.run_id:
                warnings.filterwarnings("ignore", "Experiment logs directory")
            self.logger.experiment  # noqa: B018


class _TensorBoard(_InFolder):
    """Its files stay. A purge has TensorBoard drop what they hold beyond the note, such as half a row."""

    def _open_writer(self) -> None:
        logger, options = self.logger, self.logger._kwargs
        if self._holder() is not None:
            time.sleep(
                1 - time.time() % 1
            )  # files are read in the order of their names, which hold the second
            logger._experiment, logger._kwargs = None, {**options, "purge_step": self.note["round"] + 1}
        try:
            logger.experiment  # noqa: B018
        finally:
            logger._kwargs = options


_KINDS: dict[str, type[_Feed]] = {"CSVLogger": _CSV, "TensorBoardLogger": _TensorBoard}


def _numbers(row: Mapping[str, Any], of_clients: bool) -> dict[str, float]:
    """Loggers take no lists and no text. A row holds None for what is not finite."""
    return {
        key: math.nan if value is None else value
        for key, value in row.items()
        if isinstance(value, int | float | None) and (of_clients or not key.startswith("client/"))
    }


def _nothing() -> dict[str, Any]:
    return {"round": -1, "keys": []}


def _is_a(logger: object, name: str) -> bool:
    """By name, since importing pytorch_lightning changes how the other package logs."""
    packages = ("lightning.pytorch.loggers.", "pytorch_lightning.loggers.")
    return any(
        kind.__name__ == name and kind.__module__.startswith(packages) for kind in type(logger).__mro__
    )
