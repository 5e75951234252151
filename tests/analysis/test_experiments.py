import json

import pytest

from flight import SetupError
from flight.analysis import read_runs
from tests.made_up_runs import add_evaluation, cells, write_run, write_seeds


def test_failed_unfinished_and_repeated_seeds(tmp_path):
    write_seeds(tmp_path, "a", [50, 54])
    write_run(tmp_path / "b-again", [10, 49, 54], {"workers": 4}, seed=1)
    write_run(tmp_path / "failed", [10, 99], {"rounds": 2}, seed=2, status="failed", error="NaN loss")
    write_run(tmp_path / "running", [10, 99], {"rounds": 2}, seed=3, status="running")
    table = read_runs(tmp_path).table()
    assert "52.00 ± 2.83 (n=2, 1 failed, 1 unfinished)" in table.markdown()
    notes = "\n".join(table.notes)
    assert "seed 1 counts once" in notes
    assert "disagree" not in notes
    assert "NaN loss" in notes


def test_a_finished_copy_beats_an_unfinished_one_and_copies_that_disagree_are_reported(tmp_path):
    write_run(tmp_path / "a", [10, 99], {"rounds": 2}, status="interrupted")
    write_run(tmp_path / "b", [10, 20, 50])
    write_run(tmp_path / "c", [10, 20, 51], linear=80)
    runs = read_runs(tmp_path)
    assert list(cells(runs.table()).values()) == [(50, 1)]
    assert any("knn/top1 50 against 51" in note for note in runs.notes)
    assert runs.evaluations().empty


@pytest.mark.parametrize(
    ("settings", "summary", "told"),
    [
        ({"local.lr": 0.2}, {}, "local.lr=0.2"),
        ({"model.hidden": 8}, {}, "hidden=8"),
        ({"precision": "bf16"}, {}, "precision=bf16"),
        ({"partition.name": "classes", "partition.set_aside": 0.1}, {}, "set_aside=0.1"),
        ({}, {"source": "b" * 64}, "fingerprint=bbbb"),
    ],
)
def test_unlike_runs_are_never_pooled_and_the_label_says_why(tmp_path, settings, summary, told):
    write_run(tmp_path / "a", [10, 50])
    write_run(tmp_path / "b", [10, 60], settings, seed=1, **summary)
    found = cells(read_runs(tmp_path).table())
    assert sorted(found.values()) == [(50, 1), (60, 1)]
    assert [cell for label, cell in found.items() if told in label] == [(60, 1)]


def test_incidental_settings_and_the_spelling_of_a_number_do_not_split_an_experiment(tmp_path):
    write_run(tmp_path / "a", [10, 50], {"local.lr": 1})
    write_run(tmp_path / "b", [10, 60], {"local.lr": 1.0, "workers": 8, "wandb.mode": "online"}, seed=1)
    assert list(cells(read_runs(tmp_path).table()).values()) == [(55, 2)]


def test_a_difference_that_labels_leave_out_is_noted_and_can_be_shown(tmp_path):
    write_run(tmp_path / "a", [10, 50])
    write_run(tmp_path / "b", [10, 60], {"model.name": "simclr", "local.lr": 0.5})
    runs = read_runs(tmp_path)
    assert list(cells(runs.table())) == ["byol", "simclr"]
    assert "local.lr" in runs.notes[-1]
    assert list(cells(runs.relabel(show=["local.lr"]).table()))[1] == "simclr, local.lr=0.5"


def test_evaluations_with_other_settings_or_of_another_round_get_their_own_columns(tmp_path):
    runs = write_seeds(tmp_path, "run", [50] * 5)
    add_evaluation(runs[0], 70, round=2, seed=0)
    add_evaluation(runs[1], 72, round=2, seed=1)
    add_evaluation(runs[2], 30, round=2, seed=2, epochs=5)
    add_evaluation(runs[3], 40, round=1, seed=3)
    frame = read_runs(tmp_path).table("linear/top1").frame()
    assert dict(zip(frame["metric"], frame["mean"], strict=True)) == {
        "eval/linear/top1 (epochs=200, round=last)": 71,
        "eval/linear/top1 (epochs=5, round=last)": 30,
        "eval/linear/top1 (epochs=200, round=1)": 40,
    }
    assert frame["gaps"].str.contains("seed 4 not evaluated").all()


def test_where_keeps_matching_runs_and_refuses_a_misspelt_value(tmp_path):
    write_seeds(tmp_path, "a", [50, 60, 90])
    write_seeds(tmp_path, "b", [20, 30], {"partition.name": "classes"})
    runs = read_runs(tmp_path)
    assert list(cells(runs.where({"partition": "iid", "seed": ["0", "1"]}).table()).values()) == [(55, 2)]
    assert any("no run with seed 2" in note for note in runs.notes)
    with pytest.raises(SetupError, match="They have: classes, iid"):
        runs.where({"partition": ["iid", "clases"]})
    with pytest.raises(SetupError, match="Did you mean partition"):
        runs.where({"partiton": "iid"})


def test_renaming_cannot_merge_rows(tmp_path):
    write_run(tmp_path / "a", [10, 50])
    write_run(tmp_path / "b", [10, 60], {"update.name": "fedema"})
    runs = read_runs(tmp_path)
    assert cells(runs.relabel({"replace": "FedBYOL"}).table())["FedBYOL"] == (50, 1)
    with pytest.raises(SetupError, match="same name"):
        runs.relabel({"replace": "fedema"})


def test_only_the_untrained_reference_states_its_rounds(tmp_path):
    write_run(tmp_path / "a", [10, 50])
    write_run(tmp_path / "b", [10, 60], {"update.name": "fedema"})
    write_run(tmp_path / "c", [10], {"local.epochs": 3, "local.schedule_rounds": 1})
    found = cells(read_runs(tmp_path).table())
    assert found == {"fedema": (60, 1), "replace": (50, 1), "replace, rounds=0": (10, 1)}


def test_transfer_scores_on_images_that_changed_are_not_pooled(tmp_path):
    for seed, run in enumerate(write_seeds(tmp_path, "run", [50, 50])):
        add_evaluation(run, 70 + seed, round=2, data={"name": "folder", "root": "/photos"})
        entries = json.loads((run / "evaluations.json").read_text())
        entries["linear"]["details"] = {"source": str(seed) * 64}
        (run / "evaluations.json").write_text(json.dumps(entries))
    assert read_runs(tmp_path).table("linear/top1").frame()["mean"].tolist() == [70, 71]


def test_method_names_replace_only_the_settings_that_follow_from_them(tmp_path):
    write_run(tmp_path / "a", [10, 50], {"method": "fedema", "update.name": "fedema"})
    write_run(tmp_path / "b", [10, 55], {"method": "fedema", "update.name": "fedema", "local.lr": 0.2})
    write_run(tmp_path / "c", [10, 60], {"method": "standalone", "aggregator.name": "local"})
    table = read_runs(tmp_path).relabel({"fedema": "FedEMA"}, show="method").table()
    assert cells(table) == {
        "FedEMA, local.lr=0.1": (50, 1),
        "FedEMA, local.lr=0.2": (55, 1),
        "standalone, local.lr=0.1": (60, 1),
    }
    assert "standalone stands for replace, local." in table.notes
