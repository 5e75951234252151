"""A real process, killed outright in the middle of its work."""

import signal
import subprocess
import sys
import time
from pathlib import Path

from flight.cli import main
from flight.runfolder.folder import count_rows
from tests.methods import ENCODER
from tests.tiny import assert_same, rows_of, stored, summary_of

EVERYTHING = (
    ENCODER + "update=fedema local.keep_statistics=true conditions=dropout compression=topk privacy=gaussian"
)


def test_self_supervision_with_drop_out_compression_and_privacy_continues_to_the_same_bits(tmp_path):
    def command(name):
        return [
            "train",
            *EVERYTHING.split(),
            "privacy.clip_norm=0.01",
            "rounds=16",
            f"output={tmp_path / name}",
        ]

    root, killed = Path(__file__).parents[2], tmp_path / "killed"
    with subprocess.Popen([sys.executable, "-m", "flight", *command("killed")], cwd=root) as process:
        while process.poll() is None and count_rows(killed) < 4:
            time.sleep(0.002)
        process.kill()
    assert (process.returncode, summary_of(killed)["status"]) == (-signal.SIGKILL, "running")
    assert main(command("killed")) == main(command("straight")) == 0
    assert_same(stored(killed), stored(tmp_path / "straight"))
    rows = rows_of(killed)[1:]
    assert sum(row["conditions/dropped"] for row in rows) > 0
    assert max(row.get("compression/ratio", 0) for row in rows) > 40
    assert 7.97 < rows[-1]["privacy/epsilon"] == summary_of(killed)["privacy"]["epsilon"] <= 8
