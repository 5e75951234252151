"""What a continued run notices, says and puts right."""

import errno
import os
import shutil
import subprocess
import warnings
from argparse import Namespace
from pathlib import Path

import pytest

import flight
from flight import Callback, ClientRule, RunError, SetupError
from flight.aggregators import FedDyn, Local
from flight.evaluation import EarlyStopping
from flight.runfolder.checkpoint import Checkpoints
from flight.runfolder.reading import read_run
from flight.tracking import WandbTracker, offline
from tests import methods
from tests.methods import Tally
from tests.tiny import CrashAt, CrashError, Net, assert_same, federation, points, rows_of, stored, summary_of

STOPPED = Path(__file__).with_name("stopped")
CELL = """
WEIGHT = 1.0
options = Namespace(shift=0.0, rounds=1)

def penalty(model):
    return model.head.bias.sum() * 0.1

class Base(Net):
    factor = 2
    calls = 0

    def training_step(self, batch, batch_idx):
        Base.calls += 1
        return WEIGHT * super().training_step(batch, batch_idx) + penalty(self) + options.shift

class Model(Base):
    "A classifier."
"""


class Scale(ClientRule):
    def __init__(self, factor):
        self.factor = factor

    def adjust_gradients(self, model, visit):
        model.head.bias.grad *= self.factor


class Supplies(Callback):
    def __init__(self, factor):
        self.factor, self.asked = factor, 0

    def rules(self):
        self.asked += 1
        return [Scale(self.factor)]


def warned(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return " ".join(str(each.message) for each in caught if each.category is UserWarning)


def from_cell(text, file="<cell>"):
    exec(compile(text, file, "exec"), names := {"Net": Net, "Namespace": Namespace})
    return names["Model"]()


def as_released(folder):
    """Take from the checkpoints what version 0.1.0 did not write."""
    checkpoint = (checkpoints := Checkpoints(folder / "checkpoints")).newest()
    checkpoint.idle_rounds = checkpoint.owners = None
    checkpoints.save(checkpoint)


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("+ penalty", "- penalty", "Base"),
        ("* 0.1", "* 0.2", "penalty"),
        ("WEIGHT = 1.0", "WEIGHT = 2.0", "WEIGHT"),
        ("shift=0.0", "shift=1.0", "options.shift"),
        ("factor = 2", "factor = 3", "Base.factor"),
        ("rounds=1", "rounds=2", None),
        ("A classifier.", "Something else.", None),
        ("        Base.calls", "\n        # A comment.\n        Base.calls", None),
    ],
)
def test_an_edit_in_a_notebook_is_pointed_out(old, new, name, tmp_path):
    federation(from_cell(CELL), output=tmp_path).fit(1)
    edited = federation(from_cell(CELL.replace(old, new)), output=tmp_path)
    for rounds in (1, 2, 2):
        message = warned(lambda rounds=rounds: edited.fit(rounds))
        assert f"of {name} has changed" in message if name else not message
    assert [part["from_round"] for part in summary_of(tmp_path)["code"]] == ([0, 2] if name else [0])
    assert not warned(lambda: edited.fit(1, overwrite=True))


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_the_commit_of_the_users_code_is_recorded(tmp_path):
    (script := tmp_path / "train.py").write_text(CELL)
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    script.write_text(CELL + "\n")
    federation(
        from_cell(CELL + "    def forward(self, x): return Net.forward(self, x)", script),
        output=tmp_path / "run",
    ).fit(0)
    (code,) = summary_of(tmp_path / "run")["code"]
    assert code["commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert code["uncommitted_changes"]


def test_a_value_inside_an_object_is_named_and_refused(tmp_path):
    model = Net()
    model.args = Namespace(weight=1)
    federation(model, output=tmp_path).fit(1)
    model.args.weight = 2
    with pytest.raises(SetupError, match=r"model\.args\.weight: was 1, now 2"):
        federation(model, output=tmp_path).fit(1)


def test_what_a_run_does_to_its_arguments_is_no_new_setting(tmp_path):
    class Schedule:
        def __init__(self):
            self.rate, self.asked = 1.0, []

        def __call__(self, done):
            self.asked.append(done)
            return self.rate

    run = federation(local={"schedule": (schedule := Schedule())}, output=tmp_path)
    for rounds in (1, 2, 2, 3):
        run.fit(rounds)
    schedule.rate = 0.5
    with pytest.raises(SetupError, match=r"rate: was 1\.0, now 0\.5"):
        run.fit(4)
    federation(local={"schedule": Schedule()}, output=tmp_path).fit(4)


def test_a_finished_run_says_that_it_trained_nothing(tmp_path, capsys):
    for rounds, finished in ((1, False), (1, True), (2, False)):
        federation(output=tmp_path).fit(rounds)
        assert ("Trained nothing" in capsys.readouterr().err) == finished


def test_a_callback_whose_rule_trains_is_a_setting(tmp_path):
    federation(callbacks=[first := Supplies(1.0)], output=tmp_path).fit(1)
    assert first.asked == 1
    assert first.affects_results
    for callbacks in ([Supplies(2.0)], []):
        with pytest.raises(SetupError, match=r"callbacks\.0\.factor"):
            federation(callbacks=callbacks, output=tmp_path).fit(2)


def test_each_monitor_finds_its_own_state_or_none(tmp_path):
    def totals(rounds, *steps):
        row = (
            federation(callbacks=[Tally(step) for step in steps], output=tmp_path)
            .fit(rounds)
            .metrics.iloc[-1]
        )
        return [row[f"tally/{step}"] for step in steps]

    assert totals(1, 100, 10, 1) == [100, 10, 1]
    assert totals(2, 1, 100, 10) == [2, 200, 20]
    assert totals(3, 10) == [30]
    with pytest.warns(UserWarning, match="Tally starts afresh"):
        assert totals(4, 5) == [5]


def test_an_old_checkpoint_never_gives_a_monitor_anothers_state(tmp_path):
    federation(callbacks=[Tally(100), Tally(1)], output=tmp_path).fit(1)
    as_released(tmp_path)
    with pytest.raises(SetupError, match="whose state is whose"):
        federation(callbacks=[Tally(1)], output=tmp_path).fit(2)


def test_an_old_run_says_under_which_version_it_began_and_is_then_described_in_full(tmp_path, monkeypatch):
    folder = shutil.copytree(STOPPED / "python_callbacks", tmp_path / "old")
    assert "began under flight 0.1.0" in warned(lambda: methods.train("python_callbacks", folder))
    summary = summary_of(folder)
    assert (summary["began_under"], summary["versions"]["flight"]) == ("0.1.0", flight.__version__)
    assert read_run(folder).version == f"0.1.0 then {flight.__version__}"
    assert (summary["idle_rounds"], summary["code"][0]["from_round"]) == (0, methods.HALF + 1)
    monkeypatch.setattr(methods, "Namespace", lambda lr: Namespace(lr=lr, more=1))
    with pytest.raises(SetupError, match=r"model\.options\.more"):
        methods.train("python_callbacks", folder)


@pytest.mark.filterwarnings("ignore:Round .* changed no weight")
def test_an_old_runs_idle_rounds_are_read_from_its_rows(tmp_path):
    federation(Net(lr=0.0), output=tmp_path).fit(2)
    as_released(tmp_path)
    federation(Net(lr=0.0), output=tmp_path).fit(3)
    assert (summary_of(tmp_path)["idle_rounds"], summary_of(tmp_path)["trained"]) == (3, False)


@pytest.mark.parametrize("rounds", [2, 3])
@pytest.mark.parametrize(
    ("aggregator", "name"), [(FedDyn, "model.safetensors"), (Local, "clients/1.safetensors")]
)
def test_half_written_files_go_and_a_lost_model_comes_back(aggregator, name, rounds, tmp_path):
    for output, length in ((straight := tmp_path / "straight", rounds), (folder := tmp_path / "run", 2)):
        federation(aggregator=aggregator(), output=output).fit(length)
    for place in ("", "clients", "checkpoints", "encoders/round-000001", "pictures/a/b"):
        (folder / place).mkdir(parents=True, exist_ok=True)
        (folder / place / ".file.12.partial").touch()
    (folder / "download.partial").touch()
    (folder / name).unlink()
    federation(aggregator=aggregator(), output=folder).fit(rounds)
    assert [path.name for path in folder.rglob("*.partial")] == ["download.partial"]
    assert_same(stored(folder), stored(straight))


def test_a_run_that_is_ended_where_it_stopped_is_scored_and_can_still_be_extended(tmp_path):
    class Looks(Callback):
        """Its evaluations change what it does later."""

        def on_evaluate(self, round):
            round.run.store.put(0, "looks", (round.run.store.get(0, "looks") or 0) + 1)
            round.log("earlier", len(round.run.rows))

    def run(name, *callbacks):
        parts = {"aggregator": FedDyn(), "test_data": points(9), "evaluate_every": 5, "cache_mb": 0}
        return federation(output=tmp_path / name, callbacks=[Looks(), *callbacks], **parts)

    with pytest.raises(CrashError):
        run("ended", CrashAt(3), WandbTracker(mode="offline")).fit(6)
    run("ended", WandbTracker(mode="offline")).fit(2)
    run("short").fit(2)
    ended, short = stored(tmp_path / "ended"), stored(tmp_path / "short")
    assert_same(*([side["rows"], side["final"]] for side in (ended, short)))
    score = summary_of(tmp_path / "ended")["last"]["test/top1"]
    assert list(offline.history(tmp_path / "ended" / "wandb"))[-1]["test/top1"] == score
    for name in ("ended", "long"):
        run(name).fit(6)
    ended, long = stored(tmp_path / "ended"), stored(tmp_path / "long")
    del ended["rows"][2], long["rows"][2]
    assert_same(ended, long)


def test_a_round_that_is_scored_late_can_be_the_best(tmp_path):
    def run(name, *callbacks):
        parts = {"validation_data": [points(9)] * 3, "evaluate_every": 2}
        return federation(output=tmp_path / name, callbacks=[EarlyStopping("val/loss"), *callbacks], **parts)

    with pytest.raises(CrashError):
        run("ended", CrashAt(4)).fit(6)
    for name in ("ended", "short"):
        run(name).fit(3)
    assert summary_of(tmp_path / "ended")["best"] == summary_of(tmp_path / "short")["best"]
    assert summary_of(tmp_path / "ended")["best"]["round"] == 3


@pytest.mark.parametrize("number", [errno.EIO, errno.EACCES, errno.ESTALE])
def test_any_write_error_gives_a_message_and_loses_nothing(number, tmp_path, monkeypatch):
    def failing(descriptor):
        if next(countdown, None) is None:
            raise OSError(number, os.strerror(number))

    for name, rounds in (("base", 1), ("straight", 2)):
        federation(aggregator=FedDyn(), output=tmp_path / name).fit(rounds)
    for allowed in range(number % 3, 18, 3):
        folder, countdown = shutil.copytree(tmp_path / "base", tmp_path / str(allowed)), iter(range(allowed))
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing)
            with pytest.raises(RunError, match=f"Cannot write to {folder}.*intact"):
                federation(aggregator=FedDyn(), output=folder).fit(2)
        federation(aggregator=FedDyn(), output=folder).fit(2)
        assert_same(stored(folder), stored(tmp_path / "straight"))


def test_a_missing_file_in_the_users_code_is_no_write_error(tmp_path):
    class Reads(Callback):
        def on_round_end(self, round):
            (tmp_path / "absent").read_text()

    with pytest.raises(FileNotFoundError):
        federation(callbacks=[Reads()], output=tmp_path).fit(1)
    assert len(rows_of(tmp_path)) == 1
