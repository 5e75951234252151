"""Whether a launcher started this process as one of several."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from flight.errors import SetupError, check_choice

SWITCH = "FLIGHT_LAUNCHER"


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    one_machine: bool = True
    launcher: str | None = None


def find_ranks() -> Ranks:
    """This process's place among those that torchrun or srun started, unless FLIGHT_LAUNCHER is `none`."""
    check_choice(SWITCH, choice := os.environ.get(SWITCH) or "auto", ("auto", "none"))
    ranks = _launched()
    if choice == "none":
        return Ranks(local_rank=ranks.local_rank)  # so that the runs on one machine still take a GPU each
    if ranks.rank >= ranks.size:
        raise SetupError(
            f"The environment makes this process rank {ranks.rank} of {ranks.size}, but ranks count from 0. "
            f"Correct the launcher's variables, or set {SWITCH}=none to run alone."
        )
    return ranks


def number(variable: str) -> int:
    """The value of one of a launcher's variables, or 0 if it is not set."""
    if not (text := os.environ.get(variable, "").strip() or "0").isdecimal():
        raise SetupError(f"The environment has {variable}={text}. Make it a whole number, or unset it.")
    return int(text)


def _launched() -> Ranks:
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        size = number("WORLD_SIZE")
        return Ranks(
            number("RANK"), size, number("LOCAL_RANK"), number("LOCAL_WORLD_SIZE") == size, "torchrun"
        )
    # A batch script has SLURM_NTASKS too, but only a step under srun really has that many processes.
    if "SLURM_STEP_NUM_TASKS" in env and not _outside_the_step():
        rank, size = number("SLURM_PROCID"), number("SLURM_STEP_NUM_TASKS")
        return Ranks(rank, size, number("SLURM_LOCALID"), number("SLURM_STEP_NUM_NODES") == 1, "srun")
    return Ranks()


def _outside_the_step() -> bool:
    """Whether the step's variables are only inherited, from the shell of `srun --pty` or `salloc`.

    They are for a command that is typed there, and for one in a batch script that is submitted from there. A step
    that is started from such a shell inherits SLURM_PTY_PORT too, but its tasks have no terminal.
    """
    task = number("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in os.environ or number("SLURM_PROCID"):
        return False
    with suppress(OSError):
        if b"/slurm_script\0" in Path(f"/proc/{task}/cmdline").read_bytes():  # Slurm's copy of a batch script
            return True
    with suppress(OSError):
        # A shell gives each typed command a process group. A wrapper does not, and every task runs that wrapper.
        at_python_prompt = hasattr(sys, "ps1")
        if task and os.getpgid(task) == os.getpgrp() and not at_python_prompt:
            return False
    with suppress(OSError):  # the shell keeps its terminal when a command gives it up, as under nohup
        if os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/"):
            return True
    return os.isatty(0)
