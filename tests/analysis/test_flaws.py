import pytest

from flight.analysis import read_runs
from tests.made_up_runs import write_run


@pytest.mark.parametrize(
    "evidence",
    [
        {"trained": False, "idle_rounds": 2},
        {"extra": {"updates/accepted": [..., 0, 0]}},
        {"extra": {"robust/skipped": [..., 1, 0], "update/norm": [..., 0.5, 0.0]}},
    ],
)
def test_a_cell_is_marked_if_a_run_did_not_train(tmp_path, evidence):
    write_run(tmp_path / "idle", [10, 10, 10], **evidence)
    write_run(tmp_path / "sound", [10, 20, 30], seed=1)
    table = read_runs(tmp_path).table()
    assert all("(n=2, 1 did not train)" in text for text in (table.markdown(), table.latex()))
    assert "seed 0 did not train" in table.csv()
    assert ["seed 0 did not train" in note for note in table.notes] == [True]


def test_some_idle_rounds_are_noted_and_an_untrained_reference_is_not(tmp_path):
    write_run(tmp_path / "some", [10, 10, 30], extra={"updates/accepted": [..., 0, 3]})
    write_run(tmp_path / "reference", [10])
    table = read_runs(tmp_path).table()
    assert "did not train" not in table.markdown()
    assert ["no weight in 1 of its 2 rounds" in note for note in table.notes] == [True]


def test_a_cell_that_mixes_versions_is_noted(tmp_path):
    for seed, version in enumerate(("0.1.0", "0.2.0")):
        write_run(tmp_path / version, [10, 20], seed=seed, versions={"flight": version})
    assert "flight versions 0.1.0, 0.2.0" in read_runs(tmp_path).table().notes[0]
