"""format_1/ was written by the first release and stopped after round 2. It must never be regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from flight.analysis import read_runs
from flight.cli import main
from tests.tiny import rows_of, stored

FIXTURE = Path(__file__).with_name("format_1")
COMMAND = """train update=fedema aggregator=feddyn sampler=clustered_similarity clients=3 clients_per_round=2
data.size=8 data.limit=48 data.test_limit=20 backbone.widths=[2,4] model.hidden=4 model.out=2 local.steps=2
local.batch_size=8 local.schedule_rounds=4 local.keep_optimizer=true accelerator=cpu wandb.mode=disabled""".split()


@pytest.mark.filterwarnings("ignore:The run goes on")  # under other library versions
def test_a_format_1_run_continues_to_where_a_straight_one_ends(tmp_path):
    old = shutil.copytree(FIXTURE, tmp_path / "old")
    for folder in (old, tmp_path / "new"):
        assert main([*COMMAND, "rounds=4", f"output={folder}"]) == 0
    assert rows_of(old)[:3] == rows_of(FIXTURE)  # timings included, so these rounds were not run again
    assert stored(old)["clients"].keys() == stored(tmp_path / "new")["clients"].keys()
    # Another processor rounds differently, so this is not bit for bit.
    finals = [load_file(folder / "model.safetensors") for folder in (old, tmp_path / "new")]
    torch.testing.assert_close(*finals, atol=2e-4, rtol=1e-3)


def test_a_format_1_folder_is_read_whole():
    last = json.loads((FIXTURE / "summary.json").read_text())["last"]
    assert f"{last['knn/top1']:.2f}" in read_runs(FIXTURE).table().markdown()
