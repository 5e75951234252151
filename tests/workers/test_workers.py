import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from torchmetrics import MeanMetric

from flight import Callback, ClientRule, RunError, SetupError
from flight.workers import spawn
from flight.workers.pools import balance
from tests.tiny import Net, assert_same, federation, outcome, points, summary_of


class Measuring(Net):
    def __init__(self):
        super().__init__(norm=True, dropout=0.2)
        self.mean = MeanMetric()

    def training_step(self, batch, batch_idx):
        self.mean.update(batch[0].mean())
        self.log("metric", self.mean, on_step=False, on_epoch=True)
        self.log("tf32", float(torch.backends.cudnn.allow_tf32))
        self.log("synced", batch[0].mean(), sync_dist=True)
        return super().training_step(batch, batch_idx)


class Sockets(Callback):
    def on_round_end(self, round):
        family = [psutil.Process(), *workers()]
        sockets = [socket for process in family for socket in process.net_connections("tcp")]
        self.addresses = {
            socket.laddr.ip.removeprefix("::ffff:") for socket in sockets
        }  # IPv4 as IPv6 writes it
        self.workers = len(family)


def workers():
    return [child for child in psutil.Process().children() if "flight.workers.spawn" in child.cmdline()]


def test_two_workers_match_one_keep_metrics_apart_and_stay_on_loopback(monkeypatch):
    monkeypatch.setattr(
        torch.backends.cudnn, "allow_tf32", False
    )  # a script's setting must reach the workers

    def run(count, *callbacks):
        data = {
            "knn_data": (points(2500), points(30, 1)),
            "validation_data": [points(5, seed) for seed in range(5)],
        }
        options = {"local": {"loop": "lightning"}, "workers": count, "callbacks": callbacks}
        return outcome(federation(Measuring(), [8, 40, 8, 12, 8], **options, **data).fit(2))

    sockets = Sockets()
    assert_same(run(2, sockets), run(1))
    assert (sockets.workers, sockets.addresses) == (2, {"127.0.0.1"})
    assert not workers()
    assert not torch.distributed.is_initialized()


class Sabotage(ClientRule):
    """In round 2, ends any process but the server's."""

    def __init__(self, how):
        self.how, self.server = how, os.getpid()

    def on_receive(self, model, visit):
        if visit.round == 2 and os.getpid() != self.server:
            if self.how == "raises":
                raise ValueError("no luck")
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raises", "Client 1 in round 2 failed with ValueError: no luck"),
        ("dies", "died.*Client 1 in round 2"),
    ],
)
def test_a_worker_in_trouble_ends_the_run_which_then_continues(how, message, tmp_path):
    with pytest.raises(RunError, match=message):
        federation(rules=[Sabotage(how)], workers=2, output=tmp_path).fit(3)
    assert not workers()
    assert (summary_of(tmp_path)["status"], summary_of(tmp_path)["round"]) == ("failed", 1)
    assert_same(
        outcome(federation(rules=[Sabotage(how)], output=tmp_path).fit(3)), outcome(federation().fit(3))
    )


def test_what_cannot_be_sent_to_a_worker_is_refused():
    rule = ClientRule()
    with Path(os.devnull).open("w") as rule.file, pytest.raises(SetupError, match="must copy"):
        federation(rules=[rule], workers=2).fit(1)


def test_visits_are_balanced_by_size():
    sizes = [10, 70, 20, 30, 10, 60]
    owners = balance(sizes, 2)
    assert [
        sum(size for size, owner in zip(sizes, owners, strict=True) if owner == rank) for rank in (0, 1)
    ] == [100, 100]


def test_on_windows_a_worker_watches_its_parent_without_reading_stdin(monkeypatch):
    events = []
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as parent, monkeypatch.context() as patch:
        patch.setattr(spawn, "sys", SimpleNamespace(platform="win32"))
        patch.setattr(
            spawn, "os", SimpleNamespace(_exit=lambda _: events.append(psutil.pid_exists(parent.pid)))
        )
        spawn._leave_with_parent(parent.pid)
    assert events == [False]
