"""The memory that `flight inspect` announces, against tensors counted by hand and a run's real peak."""

import re
import subprocess
import sys

import pytest

from flight.cli import main
from flight.experiment import memory
from flight.experiment.memory import TRAINING_SLACK, estimate_memory
from flight.models import Backbone, Supervised
from tests.tiny import federation, images

PEAK = """
import re, sys
from flight.cli import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def estimate(batch_size, workers=1, **backbone):
    model = Supervised(Backbone("mlp", channels=1, size=8, widths=[1000], **backbone), 3)
    plan = federation(model, (500, 500), images, {"batch_size": batch_size, "drop_last": False}).check(1).plan
    return estimate_memory(plan, workers, 0)


def test_a_batch_costs_what_its_backward_pass_needs():
    # For each image: its pixels, the hidden layer and the log-probabilities as floats, and its label.
    each = 4 * (64 + 1000 + 3) + 8
    assert estimate(300).training - estimate(100).training == pytest.approx(
        200 * each * TRAINING_SLACK, abs=2
    )
    assert estimate(10_000).training == estimate(500).training
    assert estimate(100, workers=3).training == pytest.approx(3 * estimate(100).training, abs=3)
    assert estimate(100, freeze=True).weights < estimate(100).weights


def test_inspect_warns_of_a_run_that_would_not_fit(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(memory, "PROCESS", 10**15)
    assert main(["inspect", "data.limit=50", "--pictures", str(tmp_path)]) == 0
    assert re.search(r"Memory: about 1000000\.\d+ GB.*\nWarning: this machine has", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_estimate_is_near_a_real_runs_peak(tmp_path, capsys):
    words = """backbone=resnet18 data.size=16 data.limit=300 data.test_limit=50 clients=2 rounds=2 local.steps=1
    accelerator=cpu wandb.mode=disabled""".split()
    assert main(["inspect", *words, "--pictures", str(tmp_path)]) == 0
    announced = float(re.search(r"Memory: about ([\d.]+) GB", capsys.readouterr().out)[1])
    command = [sys.executable, "-c", PEAK, "train", *words, f"output={tmp_path / 'run'}"]
    peak = int(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1]) * 1024
    assert announced == pytest.approx(peak / 1e9, rel=0.3)
