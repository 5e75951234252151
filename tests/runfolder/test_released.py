"""stopped/ and names.json were written by the first release. They must never be regenerated."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from flight.analysis import read_runs
from flight.config.catalogue import Catalogue
from flight.config.compose import load_settings
from flight.config.naming import run_folder
from tests.methods import HALF, train
from tests.tiny import assert_same, differences, rows_of, stored

STOPPED = Path(__file__).with_name("stopped")
NAMES = json.loads(Path(__file__).with_name("names.json").read_text())
# The settings that docs/stability.md gives for continuing a run of a preset that has since been corrected.
AS_RELEASED = {f"experiment=fedema_cifar{classes}": {"backbone.init": None} for classes in (10, 100)}


@pytest.mark.filterwarnings("ignore:The run goes on", "ignore:.*began from other initial weights")
@pytest.mark.parametrize("name", sorted(path.name for path in STOPPED.iterdir()))
def test_a_stopped_run_continues_to_where_a_straight_one_ends(name, tmp_path):
    old, new = shutil.copytree(STOPPED / name, tmp_path / "old"), tmp_path / "new"
    train(name, new, half=True)
    rounds_alike = not any(differences(*(as_released(run, name, finished=False) for run in (old, new))))
    for folder in (old, straight := tmp_path / "straight"):
        train(name, folder)
    assert rows_of(old)[: HALF + 1] == rows_of(STOPPED / name)  # timings included, so they were not run again
    if rounds_alike:
        assert_same(as_released(old, name), as_released(straight, name))
    else:  # another processor or another torch wrote the fixture
        assert stored(old)["clients"].keys() == stored(straight)["clients"].keys()
        assert stored(old)["callbacks"].keys() == stored(straight)["callbacks"].keys()
        torch.testing.assert_close(
            *(steady(stored(run)["final"]) for run in (old, straight)), atol=5e-3, rtol=0.01
        )


def as_released(folder, name, finished=True):
    """Without the metrics that have been added since, in the rounds that the fixture holds."""
    found = stored(folder, finished)
    for number, row in enumerate(rows_of(STOPPED / name)):
        found["rows"][number] = {key: value for key, value in found["rows"][number].items() if key in row}
    return found


def steady(files):
    """Without what magnifies rounding.

    Adam turns mere rounding in a bias before BatchNorm into whole steps. ATC's tiny contrast head ends 1e-2 apart
    under two versions of torch, while the backbone that it trains agrees to 2e-5.
    """
    unsteady = re.compile(r"(bias|running_mean)$|^contrast_head\.")
    return {
        file: {name: t for name, t in tensors.items() if not unsteady.search(name)}
        for file, tensors in files.items()
    }


def test_stopped_runs_are_read_whole():
    for folder in STOPPED.iterdir():
        assert read_runs(folder).history(unfinished=True)["round"].tolist() == list(range(HALF + 1))


def test_every_choice_and_preset_keeps_its_folder_and_its_target():
    catalogue = Catalogue()
    for word, released in NAMES.items():
        group, choice = word.split("=")
        settings = load_settings({group: choice, **AS_RELEASED.get(word, {})}, catalogue)
        assert run_folder(settings).name == released["folder"], word
        assert "target" not in released or settings[group]["_target_"] == released["target"], word
