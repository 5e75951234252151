"""Whether a launcher started this process as one of several."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    one_machine: bool = True
    launcher: str | None = None


def find_ranks() -> Ranks:
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        size = int(env["WORLD_SIZE"])
        one_machine = int(env.get("LOCAL_WORLD_SIZE", 0)) == size
        return Ranks(int(env["RANK"]), size, int(env.get("LOCAL_RANK", 0)), one_machine, "torchrun")
    # A batch script has SLURM_NTASKS too, but only a step under srun really has that many processes.
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PTY_PORT" not in env:
        rank, size = int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"])
        return Ranks(
            rank, size, int(env.get("SLURM_LOCALID", 0)), env.get("SLURM_STEP_NUM_NODES") == "1", "srun"
        )
    return Ranks()
