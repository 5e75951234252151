"""From sites' images to predictions and an exported classifier, by the four commands and without a network."""

import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.torch import save_file
from sklearn.metrics import balanced_accuracy_score, f1_score, roc_auc_score

from flight.cli import main
from flight.core.seeding import seeded
from tests.tiny import rows_of, summary_of

timm = pytest.importorskip("timm")
COUNTS = {"benign": 30, "cyst": 20, "tumour": 10}
COMMON = """data=folder data.root=sites partition=natural partition.unseen=[oslo] data.size=32 local.batch_size=8
knn.k=5 progress=false accelerator=cpu wandb.mode=disabled""".split()
WITHOUT_FLIGHT = """
import sys
sys.modules["flight"] = None
from PIL import Image
from load_classifier import CLASSES, load, preprocess
print(*CLASSES, *load()(preprocess(Image.open(sys.argv[1]))[None]).softmax(dim=1)[0].tolist())
"""


def draw(folder, generator, share):
    """The classes differ in colour, by less than the images of one class do."""
    for label, (name, count) in enumerate(COUNTS.items()):
        (folder / name).mkdir(parents=True)
        for number in range(count // share):
            colour = generator.normal(110, 25, 3) + 45 * np.eye(3)[label]
            pixels = generator.normal(colour, 20, (20, 24, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")


def scikit_learns(table):
    truth = [path.split("/")[-2] for path in table["path"]]
    return {
        "balanced_accuracy": 100 * balanced_accuracy_score(truth, table["label"]),
        "macro_f1": 100 * f1_score(truth, table["label"], average="macro"),
        "auroc": 100 * roc_auc_score(truth, table[[f"p_{name}" for name in COUNTS]], multi_class="ovr"),
    }


def test_the_four_commands_give_scikit_learns_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("The network was used."))
    generator = np.random.default_rng(0)
    for site in ("bern", "lima", "oslo"):
        draw(tmp_path / "sites" / site / "train", generator, 1)
        draw(tmp_path / "sites" / site / "test", generator, 2)
    with seeded(0):
        save_file(timm.create_model("test_resnet").state_dict(), "start.safetensors")

    backbone = "backbone=timm backbone.arch=test_resnet backbone.weights=start.safetensors".split()
    adapt = "method=fedema rounds=2 local.steps=2 output=runs/ssl".split()
    assert main(["train", *COMMON, *backbone, *adapt]) == 0
    (tmp_path / "start.safetensors").unlink()
    tune = "model=supervised init=runs/ssl labelled=0.1 rounds=3 local.epochs=8 output=runs/tuned".split()
    assert main(["train", *COMMON, *tune]) == 0
    assert main(["predict", "runs/tuned", "sites", "--out", "predictions.csv"]) == 0
    assert main(["export", "runs/tuned", "exported"]) == 0

    table, last = pd.read_csv("predictions.csv"), rows_of(tmp_path / "runs/tuned")[-1]
    assert table["label"].nunique() > 1
    assert "trained_on" not in summary_of(tmp_path / "runs/tuned")
    for prefix, sites in {"test": "bern|lima", "site/lima/test": "lima", "unseen": "oslo"}.items():
        expected = scikit_learns(table[table["path"].str.match(f"(?:{sites})/test/")])
        assert {name: last[f"{prefix}/{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)
        assert 50 < expected["auroc"] < 100

    first = table.iloc[0]
    command = [sys.executable, "-c", WITHOUT_FLIGHT, tmp_path / "sites" / first["path"]]
    words = subprocess.run(command, cwd="exported", capture_output=True, text=True, check=True).stdout.split()
    assert words[:3] == list(COUNTS)
    assert list(map(float, words[3:])) == pytest.approx(list(first.iloc[2:]), abs=1e-5)
