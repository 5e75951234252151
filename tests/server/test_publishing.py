"""Checkpoints are written while the next round trains, and nobody hears of a round before its checkpoint."""

import itertools
import os
import signal
import threading
from collections import Counter

import pytest
import torch

from flight import Callback, RunError
from flight.aggregators import FedDyn
from flight.core.codec import decode
from flight.core.store import ClientStore
from flight.rules import FedEMA
from flight.runfolder import folder as files
from flight.runfolder.checkpoint import Checkpoints
from flight.server.publishing import _may_wait
from tests.tiny import assert_same, encoder_model, federation, images, stored, summary_of


def stateful(output, *callbacks, **options):
    options |= {"rules": [FedEMA()], "aggregator": FedDyn(0.1, eval_model="all_mean"), "clients_per_round": 2}
    local = {"loop": "graph", "lanes": 2}
    return federation(
        encoder_model(), [8, 4, 8], images, local, output=output, callbacks=callbacks, **options
    )


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    stateful(folder := tmp_path_factory.mktemp("straight")).fit(4)
    return stored(folder)


class Listener(Callback):
    row_may_wait = True

    def __init__(self):
        self.heard, self.trained = [], [threading.Event() for _ in range(6)]

    def on_round_end(self, round):
        self.trained[round.number].set()

    def on_row(self, row, run):
        self.heard.append((row["round"], Checkpoints(run.folder / "checkpoints").newest().round))


@pytest.mark.parametrize("cache_mb", [512, 0])
def test_a_checkpoint_holds_its_own_round_although_the_next_has_trained(
    cache_mb, tmp_path, straight, monkeypatch
):
    def late(folder, row):
        if 0 < row["round"] < 4:  # this would never end if training waited for the disk
            assert listener.trained[row["round"] + 1].wait(60)
        append(folder, row)

    def failing(self, checkpoint):
        if checkpoint.round == 3:
            raise OSError(28, "No space left on device")
        save(self, checkpoint)

    listener, append, save = Listener(), files.append_row, Checkpoints.save
    with monkeypatch.context() as patch:
        patch.setattr(files, "append_row", late)
        patch.setattr(Checkpoints, "save", failing)
        with pytest.raises(RunError, match="disk is full"):
            stateful(tmp_path, listener, cache_mb=cache_mb).fit(4)
    assert listener.heard == [(0, 0), (1, 1), (2, 2)]
    assert summary_of(tmp_path)["round"] == 2
    stateful(tmp_path).fit(4)
    assert_same(stored(tmp_path), straight)


def test_a_callback_that_may_read_the_run_hears_of_each_round_before_the_next(tmp_path):
    class Reader(Callback):
        def on_round_start(self, round):
            events.append(("start", round.number))

        def on_row(self, row, run):
            events.append(("row", row["round"]))

    events = []
    stateful(tmp_path, Reader()).fit(2)
    assert events == [("row", 0), ("start", 1), ("row", 1), ("start", 2), ("row", 2)]


def test_state_that_fits_in_memory_is_written_once_a_round(tmp_path, monkeypatch):
    written, write = Counter(), ClientStore._write_file
    monkeypatch.setattr(
        ClientStore, "_write_file", lambda *given: written.update([given[1:3]]) or write(*given)
    )
    stateful(tmp_path).fit(3)
    assert list(written.values()) == [1] * (3 * 2 * 2)  # rounds, clients and parts


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_killed_at_any_write_continues_to_the_same_bits(tmp_path, straight):
    class Noting(Listener):
        def on_row(self, row, run):
            (tmp_path / f"heard-{allowed}").write_text(str(row["round"]))

    def killing(descriptor):
        if next(syncs) == allowed:
            os.kill(os.getpid(), signal.SIGKILL)

    for allowed in range(14, 62, 5):
        folder, syncs = tmp_path / str(allowed), itertools.count()
        if not (child := os.fork()):
            try:
                os.fsync = killing
                stateful(folder, Noting()).fit(4)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        heard = tmp_path / f"heard-{allowed}"
        if heard.exists() and heard.read_text():
            assert int(heard.read_text()) <= Checkpoints(folder / "checkpoints").newest().round
        stateful(folder).fit(4)
        assert_same(stored(folder), straight)


def test_a_subclass_with_its_own_on_row_sees_each_rounds_weights(tmp_path):
    class Reading(Listener):
        def on_round_end(self, round):
            self.weights = round.weights

        def on_row(self, row, run):
            self.heard.append(
                not row["round"] or (run.weights is self.weights and len(run.rows) == row["round"] + 1)
            )

    reading = Reading()
    assert not _may_wait(reading)
    stateful(tmp_path, reading).fit(3)
    assert reading.heard == [True] * 4


def test_changing_what_the_store_gave_does_not_reach_the_checkpoint_under_way(tmp_path):
    store = ClientStore(tmp_path, 2**20)
    store.put(0, "count", torch.zeros(()))
    flush = store.begin_flush()
    store.put(0, "count", store.get(0, "count").add_(1))
    assert decode(store.read("0.count", *flush()["0.count"])) == 0
    assert store.get(0, "count") == 1
