"""A result depends on the settings and the seed, and not on interruptions or on the number of workers."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from flight.core.store import ClientStore
from flight.tracking import WandbTracker
from tests.methods import STATEFUL, train
from tests.tiny import CrashAt, CrashError, assert_same, stored

new_store = ClientStore.__init__


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    """All methods in one launch, as srun would start it, shared by the test processes."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "two-ranks"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": str(free_port())}
            command, root = [sys.executable, "-m", "tests.methods", str(folder)], Path(__file__).parents[2]
            ranks = [
                subprocess.Popen(command, cwd=root, env={**os.environ, **step, "SLURM_PROCID": str(rank)})
                for rank in (0, 1)
            ]
            try:
                assert [rank.wait(600) for rank in ranks] == [0, 0]
            finally:
                for rank in ranks:
                    rank.kill()
    return folder


@pytest.mark.parametrize("name", STATEFUL)
def test_a_straight_a_resumed_and_a_two_worker_run_are_identical(name, tmp_path, on_two_ranks, monkeypatch):
    train(name, tmp_path / "straight")
    with monkeypatch.context() as patch:
        patch.setattr(WandbTracker, "on_update", CrashAt(4).on_update)
        # Without a cache, the unfinished round has written client state.
        patch.setattr(ClientStore, "__init__", lambda self, folder, *_: new_store(self, folder, 0))
        with pytest.raises(CrashError):
            train(name, tmp_path / "resumed")
    train(name, tmp_path / "resumed")

    straight = stored(tmp_path / "straight")
    assert straight["clients"] or straight["callbacks"] or name == "bulyan"
    assert_same(stored(tmp_path / "resumed"), straight)
    assert_same(stored(on_two_ranks / name), straight)
