import json
import os

import psutil
import pytest
import wandb

from flight import Callback, SetupError
from flight.tracking import WandbTracker, offline
from flight.tracking import wandb as tracking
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
    assert peers <= {"127.0.0.1"}
    starts = of_kind(tmp_path, "run")
    assert {(start.run_id, start.project) for start in starts} == {
        (summary_of(tmp_path)["wandb"]["id"], "study")
    }
    config = {item.key: json.loads(item.value_json) for item in starts[0].config.update}
    assert (config["local"]["batch_size"], config["aggregator"]["name"]) == (4, "FedAvg")
    assert [ending.exit_code for ending in of_kind(tmp_path, "exit")] == [1, 1, 0]
    assert ("*", "round") in {
        (metric.glob_name, metric.step_metric) for metric in of_kind(tmp_path, "metric")
    }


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


class Server:
    """Stands in for a W&B run online. It has rounds 0 and 1, and goes down at round 3."""

    id, project, entity = "id", "study", "team"

    def __init__(self):
        self.summary, self.rounds = {"round": 1}, []

    def log(self, values):
        if values["round"] == 3:
            raise ConnectionError("down")
        self.rounds.append(values["round"])

    def define_metric(self, *args, **kwargs):
        pass

    finish = define_metric


def test_online_only_missing_rounds_are_sent_and_an_outage_stops_no_training(tmp_path, monkeypatch):
    run(tmp_path, mode="disabled", rounds=2)
    server = Server()
    monkeypatch.setattr(tracking, "_logged_in", lambda: True)
    monkeypatch.setattr(wandb, "init", lambda **options: server)
    with pytest.warns(UserWarning, match="W&B failed"):
        run(tmp_path, mode="online")
    assert server.rounds == [2]
    assert (summary_of(tmp_path)["status"], len(rows_of(tmp_path))) == ("finished", 5)


def test_without_an_account_auto_is_offline_and_online_is_refused(tmp_path, monkeypatch):
    for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    assert tracking._resolve("auto") == "offline"
    with pytest.raises(SetupError, match="wandb login"):
        tracking._resolve("online")
    (tmp_path / "netrc").write_text(f"machine api.wandb.ai login user password {'0' * 40}")
    assert tracking._resolve("auto") == "online"


def test_the_confusion_matrix_recall_and_clients_names_reach_the_summary(tmp_path):
    run(tmp_path, rounds=1, class_names=["cat", "$dog$", "elk"], client_names=["a", "b", "c"])
    entry = json.loads((tmp_path / "confusion.json").read_text())["sets"]["test"]
    updates = (item for record in of_kind(tmp_path, "summary") for item in record.update)
    summary = {item.key: json.loads(item.value_json) for item in updates}
    assert summary["class_recall/test"] == dict(zip(["cat", "$dog$", "elk"], entry["recall"], strict=True))
    assert (summary["confusion_counts/test"], summary["client_names"]) == (entry["matrix"], ["a", "b", "c"])
    assert summary["confusion/test"]["_type"] == "image-file"
    assert list(tmp_path.glob(f"wandb/offline-run-*/files/{summary['confusion/test']['path']}"))
