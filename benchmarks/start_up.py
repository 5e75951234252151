"""Commands that must answer without importing torch or Lightning."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import flight


def cost(*words):
    """CPU seconds of a command, and whether it imported torch or Lightning."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "flight", *words], capture_output=True, text=True
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (2 if "ruonds=1" in words else 0), done.stderr[-500:]
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return seconds, bool(imported & {"torch", "lightning"})


def measure():
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder) / "run"
        flight.build(["model=supervised", "rounds=1", "wandb.mode=disabled", f"output={run}"]).federation.fit(
            1
        )
        seconds, heavy = zip(
            cost("--help"), cost("train", "ruonds=1"), cost("compare", str(run)), strict=True
        )
    return [
        {
            "work": "`flight --help`, a misspelt setting, `flight compare`",
            "measured": ", ".join(f"{value:.1f} s" for value in seconds)
            + f"; {'some import' if any(heavy) else 'none imports'} torch or Lightning",
        }
    ]
