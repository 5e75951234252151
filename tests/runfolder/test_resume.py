import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from flight import Callback, ClientRule, Interrupted, RunError, SetupError
from flight.aggregators import FedDyn
from tests.scripted import Cohorts
from tests.tiny import (
    CrashAt,
    CrashError,
    Net,
    assert_same,
    federation,
    outcome,
    points,
    rows_of,
    stored,
    summary_of,
)


def feddyn(folder, alpha=0.1, **options):
    return federation(aggregator=FedDyn(alpha=alpha), clients_per_round=2, output=folder, **options)


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    feddyn(folder := tmp_path_factory.mktemp("straight")).fit(4)
    return stored(folder)


def contents(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("[!.]*") if path.is_file()
    }


def test_a_finished_run_is_left_alone_and_still_gives_its_result(tmp_path):
    first = feddyn(tmp_path).fit(2)
    before = contents(tmp_path)
    assert_same(outcome(feddyn(tmp_path).fit(2)), outcome(first))
    assert contents(tmp_path) == before


def test_raising_rounds_extends_a_run(tmp_path, straight):
    feddyn(tmp_path).fit(2)
    feddyn(tmp_path).fit(4)
    assert_same(stored(tmp_path), straight)
    with pytest.raises(SetupError, match="has already run 4"):
        feddyn(tmp_path).fit(3)


def test_a_run_cannot_be_extended_past_its_schedule_unless_room_was_left(tmp_path):
    federation(local={"schedule": "cosine"}, output=tmp_path / "tight").fit(2)
    with pytest.raises(SetupError, match="reaches zero after 2 rounds"):
        federation(local={"schedule": "cosine"}, output=tmp_path / "tight").fit(3)
    federation(local={"schedule": "cosine", "schedule_rounds": 4}, output=tmp_path / "roomy").fit(2)
    extended = federation(local={"schedule": "cosine"}, output=tmp_path / "roomy").fit(4)
    assert_same(outcome(extended), outcome(federation(local={"schedule": "cosine"}).fit(4)))


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"alpha": 0.2}, "aggregator.alpha: was 0.1, now 0.2"),
        ({"model": Net(lr=0.3)}, "model.optimizer.lr: was 0.1, now 0.3"),
        ({"model": Net(dropout=0.5)}, "model.layers"),
        ({"config": {"note": "x"}}, "note: was None, now 'x'"),
        ({"seed": 1}, "seed: was 0, now 1"),
        ({"local": {"epochs": 2}}, "local.epochs"),
        ({"make": lambda size, seed: points(size, seed + 1)}, "clients' data"),
        ({"test_data": points(9, 1)}, "scored on test_data"),
    ],
)
def test_changed_settings_or_data_are_listed_and_refused(change, line, tmp_path):
    feddyn(tmp_path, test_data=points(9)).fit(1)
    before = contents(tmp_path)
    with pytest.raises(SetupError, match=line):
        feddyn(tmp_path, **{"test_data": points(9), **change}).fit(2)
    assert contents(tmp_path) == before


def test_a_module_initialised_anew_continues_from_the_first_ones_weights(tmp_path, straight):
    feddyn(tmp_path).fit(1)
    model = Net()
    torch.nn.init.ones_(model.head.weight)
    with pytest.warns(UserWarning, match="other initial weights"):
        feddyn(tmp_path, model=model).fit(4)
    assert_same(stored(tmp_path), straight)


def test_a_change_to_any_clients_module_is_noticed(tmp_path):
    federation(lambda client: Net(), output=tmp_path).fit(1)
    with pytest.raises(SetupError, match="other_clients"):
        federation(lambda client: Net(lr=0.5 if client == 2 else 0.1), output=tmp_path).fit(2)


@pytest.mark.parametrize("cache_mb", [0, 1])
def test_client_state_put_in_setup_gives_way_to_the_checkpoints(cache_mb, tmp_path):
    class Count(Callback):
        def setup(self, run):
            for client in (0, 1):
                run.store.put(client, "count", 10 * client)

        def on_round_end(self, round):
            round.run.store.put(0, "count", round.run.store.get(0, "count") + 1)
            round.log("counts", [round.run.store.get(client, "count") for client in (0, 1)])

    for rounds in (2, 4):
        result = federation(callbacks=[Count()], output=tmp_path, cache_mb=cache_mb).fit(rounds)
    assert result.metrics["counts"][1:].tolist() == [[1, 10], [2, 10], [3, 10], [4, 10]]


def test_a_signal_during_the_last_save_is_not_lost(tmp_path):
    class Late(Callback):
        def on_fit_end(self, run):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted):
        feddyn(tmp_path, callbacks=[Late()]).fit(1)
    assert summary_of(tmp_path)["status"] == "finished"


def test_another_thread_count_is_announced(tmp_path):
    feddyn(tmp_path).fit(1)
    with pytest.warns(UserWarning, match="threads: was 1, now 2"):
        feddyn(tmp_path, threads=2).fit(2)


@pytest.mark.parametrize("name", ["thesis.tex", "summary.json", "config.yaml"])
def test_a_folder_with_other_files_is_never_touched(name, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(SetupError, match=name):
        feddyn(tmp_path).fit(1)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["{}"]


def test_checkpoints_are_pruned_and_write_only_the_state_that_changed(tmp_path):
    cohorts = Cohorts([[0, 1], [1], [2], [1], [1]])
    federation(aggregator=FedDyn(alpha=0.1), sampler=cohorts, output=tmp_path).fit(5)
    folder = tmp_path / "checkpoints"
    assert sorted(path.stem for path in folder.glob("*.json")) == ["round-000004", "round-000005"]
    assert sorted(path.stem for path in folder.glob("clients/*.own.*")) == [
        "0.own.1",
        "1.own.4",
        "1.own.5",
        "2.own.3",
    ]


def test_a_stateless_client_costs_no_file(tmp_path):
    federation(Net(norm=True), output=tmp_path, cache_mb=0).fit(2)
    assert not (tmp_path / "checkpoints" / "clients").exists()


@pytest.mark.parametrize(
    "pattern", ["round-000003.json", "round-000003.safetensors", "clients/*.3.safetensors"]
)
@pytest.mark.parametrize(
    "damage", [lambda content: content[:9], lambda content: content[:-3] + b"\xff\x01\xff"]
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(pattern, damage, tmp_path, straight):
    feddyn(tmp_path).fit(3)
    path = next((tmp_path / "checkpoints").glob(pattern))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(UserWarning, match="damaged. Going back to round 2"):
        feddyn(tmp_path).fit(4)
    assert_same(stored(tmp_path), straight)


def test_a_run_with_no_readable_checkpoint_never_restarts_silently(tmp_path):
    feddyn(tmp_path).fit(3)
    for path in (tmp_path / "checkpoints").glob("round-*.safetensors"):
        path.write_bytes(b"")
    with pytest.raises(SetupError, match="No checkpoint"):
        feddyn(tmp_path).fit(4)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(SetupError, match="results but no checkpoint"):
        feddyn(tmp_path).fit(4)
    assert len(rows_of(tmp_path)) == 4


def test_a_newer_format_is_refused(tmp_path):
    feddyn(tmp_path).fit(1)
    (tmp_path / "checkpoints" / "round-000001.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(SetupError, match="Upgrade flight"):
        feddyn(tmp_path).fit(2)


def test_a_disk_that_fills_at_any_write_loses_nothing(tmp_path, straight, monkeypatch):
    def failing(descriptor):
        if next(countdown, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    feddyn(tmp_path / "base").fit(3)
    for allowed in range(100):
        folder, countdown = shutil.copytree(tmp_path / "base", tmp_path / str(allowed)), iter(range(allowed))
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", failing)
            try:
                feddyn(folder).fit(4)
                break
            except RunError as error:
                message = str(error)
        assert "The disk is full" in message
        feddyn(folder).fit(4)
        assert_same(stored(folder), straight)
        assert summary_of(folder)["status"] == "finished"
    assert 10 < allowed < 99


def test_state_that_cannot_fit_is_refused_before_round_1(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1500)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(SetupError, match="state needs about"):
        feddyn(tmp_path / "big").fit(4)
    assert not (tmp_path / "big").exists()
    assert len(federation(output=tmp_path / "small").fit(4).metrics) == 5


def test_a_second_writer_is_refused_and_a_dead_one_does_not_block(tmp_path):
    feddyn(tmp_path).fit(1)
    hold = (
        "import filelock, sys; (lock := filelock.FileLock(sys.argv[1])).acquire(); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, tmp_path / ".lock"], **pipes) as writer:
        writer.stdout.readline()
        with pytest.raises(SetupError, match="Another process"):
            feddyn(tmp_path).fit(2)
        writer.kill()
    assert len(feddyn(tmp_path).fit(2).metrics) == 3


@pytest.mark.parametrize("loop", ["lightning", "lean"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_in_mid_visit_stops_at_once_and_the_run_continues(number, loop, tmp_path, straight):
    class Signaller(ClientRule):
        def adjust_gradients(self, model, visit):
            if visit.round == 3 and len(steps) < 100:
                steps.append(visit.client)
                if len(steps) == 2:
                    signal.raise_signal(number)

    class Supply(Callback):
        affects_results = False  # its rule only watches

        def rules(self):
            return [Signaller()]

    steps, handler = [], signal.getsignal(number)
    with pytest.raises(Interrupted) as raised:
        feddyn(tmp_path, callbacks=[Supply()], local={"loop": loop}).fit(4)
    assert (raised.value.signal, len(steps), signal.getsignal(number)) == (number, 2, handler)
    assert (summary_of(tmp_path)["status"], summary_of(tmp_path)["round"]) == ("interrupted", 2)
    feddyn(tmp_path).fit(4)
    assert_same(stored(tmp_path), straight)


def test_a_crash_shows_as_failed_and_a_torn_row_is_dropped(tmp_path, straight):
    with pytest.raises(CrashError):
        feddyn(tmp_path, callbacks=[CrashAt(3)]).fit(4)
    assert summary_of(tmp_path)["status"] == "failed"
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"round": 3, "train/lo')
    feddyn(tmp_path).fit(4)
    assert_same(stored(tmp_path), straight)


def test_lost_metrics_are_noticed(tmp_path):
    feddyn(tmp_path).fit(2)
    Path(tmp_path / "metrics.jsonl").write_text('{"round": 0}\n')
    with pytest.raises(SetupError, match="should hold rounds 0 to 2"):
        feddyn(tmp_path).fit(4)
