import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from examples import own_aggregator
from flight.cli import main
from tests.scripted import close, last, sending

CONF = Path(own_aggregator.__file__).parent / "conf"


def test_each_step_is_clipped_around_the_last():
    result = sending([[1.0], [10.0]], rounds=2, aggregator=own_aggregator.CenteredClipping(radius=2))
    close(result.model.w, [(1 + 2) / 2 + (1 + 3.5) / 2])
    assert last(result, "clipping/clipped") == 1


def test_the_script_learns_and_resumes(tmp_path):
    own_aggregator.main(2, tmp_path)
    resumed, straight = own_aggregator.main(4, tmp_path), own_aggregator.main(4)
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0)
    assert last(resumed, "clipping/clipped") > 0  # or the state would not matter
    assert last(resumed, "test/top1") > resumed.metrics["test/top1"][0] + 20


@pytest.mark.filterwarnings("ignore:Collapse in round")
def test_the_command_line_combines_it_with_byol_and_a_sampler_and_resumes_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def train(rounds, name):
        settings = (
            "aggregator=centered_clipping aggregator.radius=0.001 model=byol sampler=clustered_size "
            "clients_per_round=2 data.limit=50 local.steps=1 local.schedule=constant local.loop=lean "
            f"knn.enabled=false wandb.mode=disabled rounds={rounds}"
        )
        assert main(["train", "--config-dir", str(CONF), *settings.split(), f"output={tmp_path / name}"]) == 0
        return load_file(tmp_path / name / "model.safetensors")

    train(1, "resumed")
    torch.testing.assert_close(train(2, "resumed"), train(2, "straight"), rtol=0, atol=0)
    assert "clipping/clipped" in (tmp_path / "resumed" / "metrics.jsonl").read_text()
