"""stopped_0_2/ and names_0_2.json were written by version 0.2.0. They must never be regenerated.

They hold the kinds of state, and the choices, that this version added. The runs' pictures are left out.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from flight.analysis import read_runs
from flight.config.compose import load_settings
from flight.config.naming import run_folder
from flight.config.overrides import parse
from tests.methods import HALF, ROUNDS, train
from tests.runfolder.test_released import steady
from tests.tiny import assert_same, differences, rows_of, stored, summary_of

STOPPED = Path(__file__).with_name("stopped_0_2")
NAMES = json.loads(Path(__file__).with_name("names_0_2.json").read_text())


@pytest.mark.filterwarnings("ignore:The run goes on", "ignore:.*began from other initial weights")
@pytest.mark.parametrize("name", sorted(path.name for path in STOPPED.iterdir()))
def test_a_stopped_run_continues_to_where_a_new_one_ends(name, tmp_path):
    old, new = shutil.copytree(STOPPED / name, tmp_path / "old"), tmp_path / "new"
    train(name, new, half=True)
    rounds_alike = not any(differences(*(as_released(run, name, finished=False) for run in (old, new))))
    for folder in (old, new):
        train(name, folder)
    assert rows_of(old)[: HALF + 1] == rows_of(STOPPED / name)  # timings included, so they were not run again
    assert (summary_of(old)["round"], summary_of(old)["began_under"]) == (ROUNDS, "0.2.0")
    continued, expected = (as_released(run, name) for run in (old, new))
    if rounds_alike:
        assert_same(continued, expected)
    else:  # another processor or another torch wrote the fixture
        assert continued["clients"].keys() == expected["clients"].keys()
        assert continued["callbacks"].keys() == expected["callbacks"].keys()
        torch.testing.assert_close(
            steady(continued["final"]), steady(expected["final"]), atol=1e-3, rtol=0.01
        )


def as_released(folder, name, finished=True):
    """Without the metrics that have been added since, in the rounds that the fixture holds."""
    found = stored(folder, finished)
    for number, row in enumerate(rows_of(STOPPED / name)):
        found["rows"][number] = {key: value for key, value in found["rows"][number].items() if key in row}
    return found


def test_stopped_runs_are_read_whole():
    for folder in STOPPED.iterdir():
        assert read_runs(folder).history(unfinished=True)["round"].tolist() == list(range(HALF + 1))


def test_every_choice_and_preset_keeps_its_folder_and_its_target():
    for word, released in NAMES.items():
        ((group, choice),) = parse([word]).items()
        settings = load_settings({group: choice})
        part = settings[group][choice[0]] if isinstance(choice, list) else settings[group]
        assert run_folder(settings).name == released["folder"], word
        assert "target" not in released or part["_target_"] == released["target"], word
