import os
import subprocess
import sys

import pytest

from flight import SetupError
from flight.workers.ranks import Ranks, find_ranks
from flight.workers.venue import find_venue

STEP = "SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=1"


@pytest.fixture
def ranks_under(monkeypatch):
    monkeypatch.delattr(sys, "ps1", raising=False)

    def find(environment, terminal=False):
        monkeypatch.setattr(os, "isatty", lambda _: terminal)
        for entry in environment.split():
            monkeypatch.setenv(*entry.split("="))
        return find_ranks()

    return find


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ("SLURM_NTASKS=4 SLURM_PROCID=0", Ranks()),
        (f"{STEP} SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_STEP_NUM_NODES=2", Ranks(3, 4, 1, False, "srun")),
        (
            "RANK=1 WORLD_SIZE=2 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 SLURM_STEP_NUM_TASKS=1",
            Ranks(1, 2, 1, True, "torchrun"),
        ),
    ],
)
def test_only_processes_that_a_launcher_really_started_count_as_ranks(environment, expected, ranks_under):
    assert ranks_under(environment) == expected


def test_srun_from_an_interactive_shell_is_one_run(ranks_under):
    for rank in range(4):
        assert ranks_under(f"{STEP} SLURM_PTY_PORT=1 SLURM_PROCID={rank}") == Ranks(rank, 4, 0, True, "srun")


def test_a_command_of_the_shell_runs_alone_unless_it_is_the_task_itself(ranks_under):
    shell = f"{STEP} SLURM_PTY_PORT=1 SLURM_PROCID=0"
    assert ranks_under(shell, terminal=True) == Ranks()
    assert ranks_under(f"{shell} SLURM_TASK_PID={os.getpid()}", terminal=True).size == 4


def test_pythons_own_prompt_as_the_task_runs_alone(ranks_under, monkeypatch):
    monkeypatch.setattr(sys, "ps1", ">>> ", raising=False)
    task = f"{STEP} SLURM_PTY_PORT=1 SLURM_PROCID=0 SLURM_TASK_PID={os.getpid()}"
    assert ranks_under(task, terminal=True) == Ranks()


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="Slurm runs on Linux")
@pytest.mark.parametrize(
    ("terminal", "own_group", "size"),
    [(True, True, 1), (False, True, 4), (True, False, 4)],
    ids=["shell", "step", "wrapper under --pty"],
)
def test_a_command_below_the_task_runs_alone_only_if_that_is_a_shell(terminal, own_group, size, ranks_under):
    ends = os.openpty()
    stdin = ends[1] if terminal else subprocess.DEVNULL
    with subprocess.Popen(["sleep", "600"], stdin=stdin, start_new_session=own_group) as task:
        try:
            found = ranks_under(f"{STEP} SLURM_PTY_PORT=1 SLURM_PROCID=0 SLURM_TASK_PID={task.pid}")
        finally:
            task.kill()
            for end in ends:
                os.close(end)
    assert found.size == size


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="Slurm runs on Linux")
@pytest.mark.parametrize(("name", "size"), [("slurm_script", 1), ("wrapper.sh", 4)])
def test_a_batch_script_from_an_interactive_shell_is_not_that_shells_step(name, size, ranks_under, tmp_path):
    (script := tmp_path / name).write_text("echo; read line")
    with subprocess.Popen(["sh", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as task:
        task.stdout.readline()
        assert ranks_under(f"{STEP} SLURM_PTY_PORT=1 SLURM_PROCID=0 SLURM_TASK_PID={task.pid}").size == size


def test_detection_can_be_turned_off_and_each_task_keeps_its_gpu(ranks_under):
    assert ranks_under(f"{STEP} SLURM_PROCID=3 SLURM_LOCALID=3 FLIGHT_LAUNCHER=none") == Ranks(local_rank=3)


@pytest.mark.parametrize(
    ("environment", "message"),
    [
        ("FLIGHT_LAUNCHER=off", "FLIGHT_LAUNCHER=off is unknown"),
        ("RANK=first WORLD_SIZE=2", "RANK=first"),
        ("RANK=2 WORLD_SIZE=2", "rank 2 of 2"),
        ("RANK=1 WORLD_SIZE=2", "set MASTER_ADDR and MASTER_PORT"),
    ],
)
def test_a_wrong_variable_is_named(environment, message, ranks_under):
    with pytest.raises(SetupError, match=message):
        find_venue(ranks_under(environment))


def test_the_steps_of_neighbouring_jobs_all_have_their_own_port(ranks_under):
    steps = [f"SLURM_JOB_ID={job} SLURM_STEP_ID={step}" for job in range(9990, 10020) for step in range(10)]
    assert len({find_venue(ranks_under(f"{STEP} SLURM_PROCID=0 {step}")).port for step in steps}) == len(
        steps
    )
