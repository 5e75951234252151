import json
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from flight import Callback
from flight.aggregators import FedAvg, Local
from flight.errors import Interrupted
from flight.tracking import WandbTracker, offline
from flight.tracking.wandb import add_to_run
from tests.tiny import CrashAt, CrashError, federation, points, rows_of, summary_of


def run(folder, *callbacks, mode="offline", rounds=4, **options):
    tracker = WandbTracker("study", mode=mode)
    return federation(callbacks=[*callbacks, tracker], output=folder, test_data=points(9), **options).fit(
        rounds
    )


def of_kind(folder, kind):
    return [getattr(record, kind) for record in offline.records(folder / "wandb") if record.HasField(kind)]


class DieBeforeSending(Callback):
    def on_row(self, row, run):
        if row["round"] == 2:
            raise CrashError


def test_an_offline_run_mirrors_every_round_once_through_crashes(tmp_path):
    class Sockets(Callback):
        def on_round_end(self, round):
            family = [psutil.Process(), *psutil.Process().children(recursive=True)]
            peers.update(c.raddr.ip for process in family for c in process.net_connections("inet") if c.raddr)

    peers = set()
    for crash in (CrashAt(2), DieBeforeSending()):
        with pytest.raises(CrashError):
            run(tmp_path, crash)
    run(tmp_path, Sockets())

    sent = [
        {key: value for key, value in row.items() if key[0] != "_"}
        for row in offline.history(tmp_path / "wandb")
    ]
    assert sent == rows_of(tmp_path)
    assert peers <= {"127.0.0.1", "::ffff:127.0.0.1"}  # one address, as IPv4 and IPv6 write it
    starts = of_kind(tmp_path, "run")
    assert {(start.run_id, start.project) for start in starts} == {
        (summary_of(tmp_path)["wandb"]["id"], "study")
    }
    config = {item.key: json.loads(item.value_json) for item in starts[0].config.update}
    assert (config["local"]["batch_size"], config["aggregator"]["name"]) == (4, "FedAvg")
    assert [start.resume for start in starts] == [True] * 3
    assert [ending.exit_code for ending in of_kind(tmp_path, "exit")] == [1, 1, 0]
    assert ("*", "round") in {
        (metric.glob_name, metric.step_metric) for metric in of_kind(tmp_path, "metric")
    }


def test_scores_that_were_saved_just_before_a_crash_reach_wandb_once(tmp_path):
    with pytest.raises(CrashError):
        run(tmp_path, CrashAt(3), evaluate_every=4)
    with pytest.raises(CrashError):
        run(tmp_path, DieBeforeSending(), evaluate_every=4, rounds=2)
    run(tmp_path, evaluate_every=4, rounds=2)
    run(tmp_path, evaluate_every=4, rounds=3)
    sent = [(row["round"], row.get("test/loss")) for row in offline.history(tmp_path / "wandb")]
    scores = [row.get("test/loss") for row in rows_of(tmp_path)]
    assert scores[2] is not None
    assert sent == [(0, scores[0]), (1, None), (2, None), (2, scores[2]), (3, scores[3])]


def test_seeds_share_a_group_and_experiments_do_not(tmp_path):
    settings = [{"seed": 0}, {"seed": 1}, {"clients_per_round": 1}]
    for index, options in enumerate(settings):
        run(tmp_path / str(index), rounds=0, **options)
    first, second, other = (of_kind(tmp_path / str(index), "run")[0] for index in range(3))
    assert first.run_group == second.run_group != other.run_group
    assert first.run_id != second.run_id


def test_a_part_cut_short_by_a_kill_is_read_up_to_the_cut(tmp_path):
    run(tmp_path, rounds=40)
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert path.stat().st_size > 40_000
    assert [row["round"] for row in offline.history(tmp_path / "wandb")] == list(range(41))
    os.truncate(path, 35_000)
    assert 0 < len(list(offline.history(tmp_path / "wandb"))) < 41
    run(tmp_path, rounds=41)
    assert [row["round"] for row in offline.history(tmp_path / "wandb")] == list(range(42))


def test_the_confusion_matrix_recall_and_clients_names_reach_the_summary(tmp_path):
    run(tmp_path, rounds=1, class_names=["cat", "$dog$", "elk"], client_names=["a", "b", "c"])
    entry = json.loads((tmp_path / "confusion.json").read_text())["sets"]["test"]
    updates = (item for record in of_kind(tmp_path, "summary") for item in record.update)
    summary = {item.key: json.loads(item.value_json) for item in updates}
    assert summary["class_recall/test"] == dict(zip(["cat", "$dog$", "elk"], entry["recall"], strict=True))
    assert (summary["confusion_counts/test"], summary["client_names"]) == (entry["matrix"], ["a", "b", "c"])
    assert summary["confusion/test"]["_type"] == "image-file"
    assert list(tmp_path.glob(f"wandb/offline-run-*/files/{summary['confusion/test']['path']}"))


@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_only_the_schedulers_warning_has_a_sweep_queue_the_trial_again(tmp_path, stop):
    class Stop(Callback):
        def on_round_start(self, round):
            signal.raise_signal(getattr(signal, stop))

    with pytest.raises(Interrupted):
        run(tmp_path, Stop())
    assert len(of_kind(tmp_path, "preempting")) == (stop == "SIGUSR1")
    assert [ending.exit_code for ending in of_kind(tmp_path, "exit")] == [1]


@pytest.mark.parametrize("aggregator", [FedAvg, Local])
def test_an_offline_artifact_lies_in_the_run_folder_and_outlasts_further_training(tmp_path, aggregator):
    def train(rounds):
        tracker = WandbTracker(mode="offline", artifact=True)
        federation(callbacks=[tracker], output=tmp_path, aggregator=aggregator()).fit(rounds)
        final = [*tmp_path.glob("model.safetensors"), *tmp_path.glob("clients/*")]
        return {path.name: path.read_bytes() for path in final}

    saved = [train(1), train(2)]
    assert saved[0] != saved[1]
    manifests = [artifact.manifest.contents for artifact in of_kind(tmp_path, "artifact")]
    assert [
        {each.path: Path(each.local_path).read_bytes() for each in entries} for entries in manifests
    ] == saved
    assert all(Path(each.local_path).is_relative_to(tmp_path) for entries in manifests for each in entries)


def test_a_relative_folder_gets_its_rows_after_the_working_directory_has_changed(tmp_path, monkeypatch):
    for place in (tmp_path / "first", tmp_path / "second"):
        place.mkdir()
        monkeypatch.chdir(place)
        run("run", rounds=1)
        assert [row["round"] for row in offline.history(place / "run" / "wandb")] == [0, 1]


def test_a_finished_run_is_sent_once_if_wandb_never_got_it(tmp_path):
    run(tmp_path, mode="disabled")
    before = summary_of(tmp_path)
    for _ in range(2):
        run(tmp_path)
        assert [row["round"] for row in offline.history(tmp_path / "wandb")] == list(range(5))
    (start,) = of_kind(tmp_path, "run")
    link = {"id": start.run_id, "project": "study", "entity": None, "mode": "offline"}
    assert summary_of(tmp_path) == before | {"wandb": link}
    shutil.rmtree(tmp_path / "wandb")
    run(tmp_path)
    assert not (tmp_path / "wandb").exists()


def test_the_link_of_an_earlier_release_keeps_its_run_group_and_tags(tmp_path):
    def train(rounds, **options):
        federation(callbacks=[WandbTracker(mode="offline", **options)], output=tmp_path).fit(rounds)

    train(1, project="old", group="first", tags=["paper"])
    path = tmp_path / "wandb" / "link.json"
    link = json.loads(path.read_text())
    path.write_text(json.dumps({key: link[key] for key in ("id", "project", "entity", "uploaded", "mode")}))
    train(1)
    add_to_run(tmp_path, {"eval/knn/top1": 50})
    train(2)
    assert [(each.run_id, each.project, each.run_group, each.tags) for each in of_kind(tmp_path, "run")] == [
        (link["id"], "old", "first", ["paper"])
    ] * 3
    assert [row["round"] for row in offline.history(tmp_path / "wandb")] == [0, 1, 2]
