import pytest

from flight import SetupError
from flight.analysis import build_dashboard, read_runs
from flight.analysis.dashboard import PLOTTED_KEYS
from flight.cli import main


@pytest.mark.filterwarnings("ignore:Pydantic V1 style")
def test_the_workspace_plots_the_listed_keys_against_the_round():
    pytest.importorskip("wandb_workspaces")
    workspace = build_dashboard("team/flight")
    panels = [panel for section in workspace.sections for panel in section.panels]
    assert {panel.x for panel in panels} == {"round"}
    assert {"round", *(key for panel in panels for key in panel.y)} == set(PLOTTED_KEYS)
    assert (workspace.entity, workspace.project) == ("team", "flight")


def test_a_project_without_its_entity_is_refused():
    with pytest.raises(SetupError, match="give the entity too"):
        build_dashboard("flight")


def test_every_plotted_key_is_one_that_runs_log(tmp_path):
    tiny = "data.limit=70 data.test_limit=20 data.size=8 backbone.widths=[4] rounds=2 local.steps=1 local.loop=lean"
    experiments = [
        "update=fedema clients=2",
        "model=supervised aggregator=feddyn sampler=md clients=2 partition.holdout=0.2",
        "model=supervised aggregator=bulyan byzantine=sign_flip clients=7",
    ]
    for index, settings in enumerate(experiments):
        command = f"train {tiny} {settings} wandb.mode=disabled progress=false"
        assert main([*command.split(), f"output={tmp_path / str(index)}"]) == 0
    logged = read_runs(tmp_path).history().select_dtypes("number").dropna(axis="columns", how="all")
    assert set(PLOTTED_KEYS) <= set(logged)
