import pytest

import flight
from flight.config.recipes import LINE

SMALL = ["model=mine", "data.limit=40", "data.test_limit=20", "data.size=8"]


def told(tmp_path, text, *words):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_text(text)
    experiment = flight.build([*SMALL, *words], config_dirs=[tmp_path])
    return experiment, "".join(line for line in experiment.clients.report if "recipe" in line)


def test_an_own_encoder_without_a_recipe_is_told_the_line(tmp_path):
    _, note = told(tmp_path, "_target_: flight.models.SimCLR\n", "local.lr=0.1")
    assert "local.epochs=1 (BYOL: 5)" in note
    assert LINE in note
    assert "local.lr" not in note


def test_that_line_gives_it_byols_recipe(tmp_path):
    experiment, note = told(tmp_path, f"{LINE}\n_target_: flight.models.SimCLR\n")
    assert (experiment.settings["local"], note) == (flight.build(["model=byol"]).settings["local"], "")


@pytest.mark.parametrize("text", ["_target_: flight.models.Supervised\n", "defaults: [byol, _self_]\n"])
def test_a_classifier_and_a_file_that_inherits_the_recipe_are_not_told(text, tmp_path):
    assert told(tmp_path, text, "local.epochs=1")[1] == ""
