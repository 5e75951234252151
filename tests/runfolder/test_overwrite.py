import shutil

import pytest
from filelock import FileLock

from flight import Callback, SetupError
from flight.aggregators import Krum, Local
from flight.evaluation import EarlyStopping
from tests.tiny import CrashAt, CrashError, Net, assert_same, federation, points, stored, summary_of


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files if path.name != ".lock"}


@pytest.fixture
def folder(tmp_path):
    federation(aggregator=Local(), output=tmp_path / "run").fit(3)
    (tmp_path / "run" / "evaluations.json").write_text("{}")
    (tmp_path / "run" / "notes.txt").write_text("mine")
    return tmp_path / "run"


@pytest.mark.parametrize("damaged", [False, True])
def test_nothing_of_the_old_run_stays_but_the_users_own_files(damaged, folder, tmp_path):
    for path in folder.glob("checkpoints/round-*") if damaged else ():
        path.write_text("")
    for output in (folder, new := tmp_path / "new"):
        federation(Net(lr=0.2), output=output).fit(2, overwrite=True)
    assert_same(stored(folder), stored(new))
    assert {path.name for path in contents(folder).keys() ^ contents(new).keys()} == {"notes.txt"}


@pytest.mark.parametrize(
    ("parts", "error"),
    [
        ({"aggregator": Krum(f=5)}, SetupError),
        ({"callbacks": [EarlyStopping()]}, SetupError),
        ({"callbacks": [EarlyStopping("val/los")], "validation_data": [points(5)] * 3}, SetupError),
        ({"callbacks": [type("Faulty", (Callback,), {"setup": lambda *_: 1 / 0})()]}, ZeroDivisionError),
    ],
)
def test_a_refused_run_loses_nothing(parts, error, folder):
    before = contents(folder)
    with pytest.raises(error):
        federation(output=folder, evaluate_every=2, **parts).fit(4, overwrite=True)
    assert contents(folder) == before


def test_a_new_run_that_has_begun_is_the_one_that_continues(folder, tmp_path):
    with pytest.raises(CrashError):
        federation(output=folder, callbacks=[CrashAt(1)]).fit(2, overwrite=True)
    for output in (folder, tmp_path / "new"):
        federation(output=output).fit(2)
    assert_same(stored(folder), stored(tmp_path / "new"))


def test_a_kill_before_the_new_run_began_loses_nothing(folder, tmp_path):
    class Photograph(Callback):
        def setup(self, run):
            shutil.copytree(folder, tmp_path / "killed")

    before = contents(folder)
    federation(output=folder, callbacks=[Photograph()]).fit(1, overwrite=True)
    federation(aggregator=Local(), output=tmp_path / "killed").fit(3)
    assert contents(tmp_path / "killed") == before


def test_only_a_folder_of_flights_that_nobody_writes_to_is_replaced(folder, tmp_path):
    before = contents(tmp_path)
    for lock in (".lock", ".evaluations.lock"):
        with FileLock(folder / lock), pytest.raises(SetupError, match="is writing"):
            federation(output=folder).fit(1, overwrite=True)
    with pytest.raises(SetupError, match="not a run folder"):
        federation(output=tmp_path).fit(1, overwrite=True)
    with pytest.raises(SetupError, match="overwrite"):
        federation(output=folder).fit(1, overwrite="no")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("variable", ["SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"])
def test_a_restarted_job_continues(variable, folder, monkeypatch):
    rows = (folder / "metrics.jsonl").read_text()
    monkeypatch.setenv(variable, "1")
    with pytest.warns(UserWarning, match="continued and not overwritten"):
        federation(aggregator=Local(), output=folder).fit(4, overwrite=True)
    assert (folder / "metrics.jsonl").read_text().startswith(rows)
    monkeypatch.setenv(variable, "0")
    federation(output=folder).fit(1, overwrite=True)
    assert summary_of(folder)["round"] == 1


def test_a_restart_that_torchrun_does_not_count_continues_too(folder, monkeypatch):
    def start(launch, process, rounds):
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", f"logs/{launch}/attempt_0/0/error.json")
        monkeypatch.setattr("flight.server.restarts._PROCESS", process)
        return federation(output=folder).fit(rounds, overwrite=True).metrics["time/round"][1]

    first = start("a", 1, 1)
    assert (second := start("a", 1, 1)) != first  # the same script asks twice
    with pytest.warns(UserWarning, match="torchrun has restarted"):
        assert start("a", 2, 2) == second
    assert start("b", 3, 2) != second


def test_the_users_files_among_the_runs_own_stay(folder):
    names = [
        "pictures/figure.png",
        "checkpoints/best.ckpt",
        "clients/sites/0.csv",
        "encoders/export.safetensors",
    ]
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    before = contents(folder)
    with pytest.raises(SetupError):
        federation(output=folder, aggregator=Krum(f=5)).fit(1, overwrite=True)
    assert contents(folder) == before
    federation(output=folder).fit(1, overwrite=True)
    assert [(folder / name).read_text() for name in names] == names
    assert not (folder / "clients" / "0.safetensors").exists()
    assert not (folder / ".replaced").exists()
