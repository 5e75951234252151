"""Ranks on loopback: as threads where that will do, since a process takes seconds to start."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from torch import distributed

from flight import Interrupted, RunError, SetupError
from flight.cli import main
from flight.workers import launch, links, meeting
from flight.workers.meeting import Meeting
from flight.workers.ranks import Ranks
from flight.workers.venue import Venue
from tests.tiny import federation

LONG = 120  # seconds, which no passing test waits for


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(autouse=True)
def at_exit(monkeypatch):
    """What the ranks of a test would call as their processes end."""
    calls = set()
    monkeypatch.setattr(meeting, "atexit", SimpleNamespace(register=calls.add, unregister=calls.discard))
    return calls


def venues(size, port, name="flight"):
    return [Venue(Ranks(rank, size, rank, True, "srun"), "127.0.0.1", port, name) for rank in range(size)]


def step(rank, size, port):
    names = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES", "MASTER_PORT", "SLURM_PTY_PORT")
    return dict(zip(names, map(str, (rank, size, 1, port, 1)), strict=True))


def assert_linked(meetings):
    server, *others = ends = [each.wait(LONG) for each in meetings]
    for other in others:
        other.send(0, {"from": other.rank})
        assert server.inbox.get(timeout=LONG) == (other.rank, {"from": other.rank})
    with ThreadPoolExecutor(len(ends)) as pool:
        list(pool.map(lambda end: end.close(), ends))


def until(condition):
    for _ in range(100 * LONG):
        if condition():
            return
        threading.Event().wait(0.01)
    pytest.fail("it never came to pass")


def test_ranks_meet_run_after_run_whoever_comes_first_and_on_loopback_only(port):
    places = venues(3, port)
    assert_linked([Meeting(place) for place in reversed(places)][::-1])
    assert_linked([Meeting(place) for place in places])
    sockets = psutil.Process().net_connections("tcp")
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN" and each.laddr.port == port} == {
        "127.0.0.1"
    }


def test_restarted_ranks_meet_in_a_store_that_holds_earlier_attempts(port, monkeypatch):
    agent = venues(1, port)[0].open()
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    assert_linked([Meeting(place) for place in venues(2, port)])
    for restarts in ("01", "30"):  # which each node counts for itself
        earlier, (server, other) = agent.get("attempt").decode(), venues(2, port)
        before = agent.get(f"{earlier}/1")
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", restarts[1])
        first = Meeting(other)
        until(lambda: agent.get(f"{earlier}/1") != before)  # noqa: B023 - it has found the stale attempt
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", restarts[0])
        assert_linked([Meeting(server), first])


def test_each_waiting_rank_says_who_is_missing_and_one_that_leaves_is_missed_again(port, capsys, monkeypatch):
    monkeypatch.setattr(meeting, "QUIET_SECONDS", 0)
    places = venues(4, port)
    server, other = Meeting(places[0]), Meeting(places[2])
    until(lambda: server._missing == other._missing == [1, 3])
    with pytest.raises(RunError, match=f"Rank 2 gave up .* for ranks 1, 3 of 4, at 127.0.0.1:{port}"):
        other.wait(0.2)
    assert "Rank 2 is waiting for ranks 1, 3 of 4" in capsys.readouterr().err
    until(lambda: server._missing == [1, 2, 3])
    with pytest.raises(RunError, match=r"ranks 1, 2, 3 of 4.*FLIGHT_LAUNCHER=none"):
        server.wait(0)
    with pytest.raises(RunError, match="gave up"):  # a sweep does not wait anew in each cell
        Meeting(places[0])


def test_a_rank_of_another_step_is_not_taken_in_and_a_busy_port_is_named(port):
    own, other = venues(2, port, "flight/7.0"), venues(2, port, "flight/7.1")
    own[0].open()
    with pytest.raises(SetupError, match=f"port {port}.*MASTER_PORT"):
        Meeting(other[0]).wait(LONG)
    stranger = Meeting(other[1])
    assert_linked([Meeting(place) for place in own])
    with pytest.raises(RunError, match="rank 0 of 2"):
        stranger.wait(0)


def test_between_runs_rank_0_is_awaited_for_as_long_as_it_lives(port):
    server, other = venues(2, port)
    assert_linked([Meeting(server), Meeting(other)])
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(launch._wait, Meeting(other), timedelta(0))
        threading.Event().wait(0.1)
        assert_linked([Meeting(server), SimpleNamespace(wait=waiting.result)])
        waiting = pool.submit(launch._wait, Meeting(other), timedelta(0))
        server._store = None
        with pytest.raises(RunError, match=r"Rank 1 lost touch .* rank 0 of 2"):
            waiting.result(LONG)


def test_under_torchrun_nobody_waits_for_a_rank_0_that_has_ended_well(port, monkeypatch, at_exit):
    agent = venues(1, port)[0]
    agent.open()
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    for _ in range(2):  # the restarted ranks are not misled by the end of the earlier rank 0
        places = venues(2, port)
        assert_linked([Meeting(place) for place in places])
        first = Meeting(places[0])
        assert not at_exit
        assert_linked([first, Meeting(places[1])])
        late = Meeting(places[1])
        at_exit.pop()()
        with pytest.raises(RunError, match="rank 0 has ended"):
            late.wait(LONG)


def test_rank_0_waits_once_and_not_for_each_rank_that_is_still_reading_data(port, monkeypatch):
    server, *others = [each.wait(LONG) for each in [Meeting(place) for place in venues(4, port)]]
    waits = []
    with monkeypatch.context() as patch:
        patch.setattr(links, "time", SimpleNamespace(monotonic=lambda: sum(waits)))
        for listener in server._listeners.values():
            patch.setattr(listener, "join", waits.append)
        server.close()
    for end in (*others, server):
        end.close()
    assert sum(waits) == links._FAREWELL_SECONDS


def test_connections_that_fail_name_the_remedy(port, monkeypatch):
    def unreachable(*_):
        raise distributed.DistNetworkError("No route to host")

    monkeypatch.setattr(meeting, "Links", unreachable)
    for each in [Meeting(place) for place in venues(2, port)]:
        with pytest.raises(RunError, match=r"No route to host.*GLOO_SOCKET_IFNAME"):
            each.wait(LONG)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_waiting_rank_is_stopped_by_a_signal(rank, number, port, monkeypatch):
    for name, value in step(rank, 2, port).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(os, "isatty", lambda _: False)
    monkeypatch.setattr(meeting, "QUIET_SECONDS", 0)
    monkeypatch.setattr(meeting, "print", lambda *_, **__: signal.raise_signal(number), raising=False)
    with pytest.raises(Interrupted, match=number.name):
        federation().fit(1)


def test_a_rank_that_fails_alone_gives_its_own_error(port, monkeypatch, tmp_path, capsys):
    for name, value in step(1, 2, port).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(launch, "LAST_CALL", timedelta(0))
    assert (
        main(["train", "data=folder", f"data.root={tmp_path / 'absent'}", f"output={tmp_path / 'run'}"]) == 2
    )
    assert "absent" in capsys.readouterr().err


# Rank 1 lacks its data in the first cell. In the second, it must not end before rank 0 has evaluated.
OTHER_RANK = """
import sys
from pathlib import Path
from flight import SetupError
from flight.cli import main
from flight.experiment import assembly

def build_clients(settings, build=assembly.build_clients):
    if settings["seed"] == 0:
        raise SetupError("The images are not on this node.")
    return build(settings)

assembly.build_clients = build_clients
status = main(sys.argv[2:])
sys.exit(status if list(Path(sys.argv[1]).glob("*/evaluations.json")) else 99)
"""


def test_a_rank_without_data_tells_rank_0_and_the_sweep_stays_in_step(port, monkeypatch, tmp_path, capsys):
    words = "train -m model=supervised backbone=mlp data.limit=100 rounds=1 evaluate=knn wandb.mode=disabled"
    words = [*words.split(), "accelerator=cpu", "seed=0,1", f"output={tmp_path}"]
    command, root = [sys.executable, "-c", OTHER_RANK, tmp_path, *words], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, env={**os.environ, **step(1, 2, port)}) as other:
        try:
            for name, value in step(0, 2, port).items():
                monkeypatch.setenv(name, value)
            monkeypatch.setattr(os, "isatty", lambda _: False)
            assert (main(words), other.wait(5 * LONG)) == (2, 2)
        finally:
            other.kill()
    assert "The images are not on this node. (on worker 1)" in capsys.readouterr().err
    (summary,) = tmp_path.glob("*seed1*/summary.json")
    assert json.loads(summary.read_bytes())["status"] == "finished"
