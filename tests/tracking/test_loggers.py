import csv
import importlib
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from flight import Callback
from flight.errors import SetupError
from flight.tracking import WandbTracker
from tests.tiny import CrashAt, CrashError, Net, federation, points, rows_of

events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


class Listing(Logger):
    name, version = "listing", 0

    def __init__(self):
        self.calls, self.endings = [], []

    def log_metrics(self, metrics, step=None):
        self.calls.append((step, dict(metrics)))

    def log_hyperparams(self, params):
        pass

    def finalize(self, status):
        self.endings.append(status)


def both(folder, package="lightning.pytorch", **options):
    loggers = importlib.import_module(f"{package}.loggers")
    return [
        loggers.CSVLogger(folder, "csv", **options),
        loggers.TensorBoardLogger(folder, "board", **options),
    ]


def fit(folder, rounds, loggers, overwrite=False, **options):
    run = federation(test_data=points(9, seed=9), output=folder / "run", loggers=loggers, **options)
    return run.fit(rounds, overwrite)


def numbers(rows):
    return [(row["round"], k, v) for row in rows for k, v in row.items() if isinstance(v, int | float)]


def assert_logged_once(folder, version="version_0"):
    expected = sorted(numbers(rows_of(folder / "run")))
    with (folder / "csv" / version / "metrics.csv").open() as file:
        lines = list(csv.DictReader(file))
    assert [int(line["step"]) for line in lines] == list(range(expected[-1][0] + 1))
    written = [
        (int(line["step"]), k, float(v)) for line in lines for k, v in line.items() if v and k != "step"
    ]
    assert sorted(written) == expected
    board = events.EventAccumulator(str(folder / "board" / version)).Reload()
    shown = sorted(
        (each.step, tag, each.value) for tag in board.Tags()["scalars"] for each in board.Scalars(tag)
    )
    assert shown == [(step, key, pytest.approx(value, rel=1e-6)) for step, key, value in expected]


def versions(folder):
    return sorted(path.name for path in folder.glob("*/version_*"))


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.filterwarnings("error:Experiment logs directory")
def test_a_crashed_a_continued_and_a_finished_run_keep_one_folder_with_each_row_once(tmp_path, package):
    with pytest.raises(CrashError):
        fit(tmp_path, 3, both(tmp_path, package), callbacks=[CrashAt(2)])
    for _ in range(2):
        fit(tmp_path, 3, loggers := both(tmp_path, package))
        assert_logged_once(tmp_path)
        assert [logger.version for logger in loggers] == [0, 0]
    assert versions(tmp_path) == ["version_0"] * 2


@pytest.mark.parametrize("version", [None, "mine"])
def test_the_same_objects_serve_a_continued_run_and_then_a_new_one(tmp_path, version):
    loggers = both(tmp_path, version=version)
    for rounds in (1, 3):
        fit(tmp_path, rounds, loggers)
    assert_logged_once(tmp_path, version or "version_0")
    fit(tmp_path, 2, loggers, overwrite=True, model=Net(lr=0.5))
    assert_logged_once(tmp_path, version or "version_1")


KILLED = """
import os, signal, sys
from pathlib import Path
from tests.tracking.test_loggers import both, fit

folder = Path(sys.argv[1])
loggers = both(folder)

def log_half(metrics, step, log=loggers[1].log_metrics):
    log(dict(list(metrics.items())[:5]) if step == 2 else metrics, step)
    if step == 2:
        loggers[1].save()
        os.kill(os.getpid(), signal.SIGKILL)

loggers[1].log_metrics = log_half
fit(folder, 4, loggers)
"""


def test_a_kill_in_the_middle_of_a_row_loses_and_repeats_nothing(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path], cwd=Path(__file__).parents[2])
    assert killed.returncode == -9
    fit(tmp_path, 4, both(tmp_path))
    assert_logged_once(tmp_path)
    assert versions(tmp_path) == ["version_0"] * 2


def test_any_logger_gets_each_number_once_even_of_a_round_that_is_scored_on_continuing(tmp_path):
    first, second = Listing(), Listing()
    with pytest.raises(CrashError):
        fit(tmp_path, 5, [first, *both(tmp_path)], callbacks=[CrashAt(3)], evaluate_every=5)
    fit(tmp_path, 2, [second, *both(tmp_path)], evaluate_every=5)
    given = [(step, *item) for step, metrics in first.calls + second.calls for item in metrics.items()]
    assert sorted(given) == sorted(numbers(rows_of(tmp_path / "run")))
    assert [(step, "test/top1" in metrics) for step, metrics in second.calls] == [(2, True)]
    assert (first.endings, second.endings) == (["failed"], ["success"])
    assert_logged_once(tmp_path)


@pytest.mark.parametrize("rounds", [2, 3])
def test_a_logger_that_comes_late_gets_the_earlier_rounds(tmp_path, rounds):
    fit(tmp_path, 2, [])
    fit(tmp_path, rounds, both(tmp_path))
    assert_logged_once(tmp_path)


def test_a_version_that_another_run_has_taken_is_left_alone(tmp_path):
    fit(tmp_path, 1, [CSVLogger(tmp_path, "csv")])
    shutil.rmtree(tmp_path / "csv")
    federation(loggers=[CSVLogger(tmp_path, "csv")]).fit(1)
    others = (path := tmp_path / "csv" / "version_0" / "metrics.csv").read_bytes()
    fit(tmp_path, 2, [CSVLogger(tmp_path, "csv"), TensorBoardLogger(tmp_path, "board", version=1)])
    assert path.read_bytes() == others
    assert_logged_once(tmp_path, "version_1")


def test_what_is_not_finite_arrives_as_nan_without_a_run_folder():
    class Diverged(Callback):
        def on_round_end(self, round):
            round.log("odd", math.inf)

    federation(callbacks=[Diverged()], loggers=[logger := Listing()]).fit(2)
    assert [step for step, _ in logger.calls] == [0, 1, 2]
    assert math.isnan(logger.calls[-1][1]["odd"])


def test_bad_loggers_are_refused_before_training(tmp_path):
    logger = Listing()
    for loggers, message in [
        (logger, "give a list"),
        ([WandbTracker()], r"loggers\[0\] is a WandbTracker"),
        ([logger, logger], "listed twice"),
    ]:
        with pytest.raises(SetupError, match=message):
            federation(loggers=loggers)
    (tmp_path / "file").touch()
    for unwritable in both(tmp_path / "file"):
        with pytest.raises(SetupError, match="cannot write to"):
            federation(loggers=[unwritable], callbacks=[CrashAt(1)]).fit(1)
