import pytest

from flight import SetupError
from flight.analysis import build_dashboard
from flight.analysis.dashboard import PLOTTED_KEYS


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
