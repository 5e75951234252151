"""Whether a launcher has started this command again by itself, so that it must continue and not overwrite."""

import os
import socket
import uuid
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

LAUNCH = "launch"  # in summary.json
_PROCESS = uuid.uuid4().hex
_COUNTERS = {
    "SLURM_RESTART_COUNT": "Slurm has requeued",
    "TORCHELASTIC_RESTART_COUNT": "torchrun has restarted",
}


def launch() -> dict[str, Any] | None:
    """Names this process and the torchrun that started it, by the log folder that each torchrun makes anew."""
    parents = PurePath(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parents  # <logs>/attempt_N/<rank>/
    if len(parents) < 3 or not parents[1].name.startswith("attempt_"):
        return None
    return {"torchrun": f"{socket.gethostname()}:{parents[2]}", "process": _PROCESS}


def restarted(summary: Mapping[str, Any]) -> str | None:
    """Who has restarted the job, given the summary of the run in its folder."""
    for variable, who in _COUNTERS.items():
        if os.environ.get(variable, "").strip() not in ("", "0"):
            return who
    # torchrun does not count a restart for a node that has joined, left or failed elsewhere.
    now, before = launch(), summary.get(LAUNCH)
    if now and before and now != before and now["torchrun"] == before.get("torchrun"):
        return _COUNTERS["TORCHELASTIC_RESTART_COUNT"]
    return None
