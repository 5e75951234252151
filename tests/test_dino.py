import math
import runpy
from pathlib import Path

import pytest
import torch

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "dino.py"))


def test_dino_holds_its_prototypes_for_one_round_and_follows_one_cosine():
    one, three = (EXAMPLE["main"](rounds, limit=100, width=4) for rounds in (1, 3))
    torch.manual_seed(0)
    start = EXAMPLE["Dino"](4).student.prototypes.weight
    assert torch.equal(one.model.student.prototypes.weight, start)
    assert not torch.equal(three.model.student.prototypes.weight, start)
    rates = [3e-3 * (1 + math.cos(math.pi * step / 3)) / 2 for step in range(3)]
    assert three.metrics["train/lr"][1:].tolist() == pytest.approx(rates)
