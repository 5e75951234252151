import csv
import io
import shutil
import subprocess

import numpy as np
import pytest

from flight import SetupError
from flight.analysis import read_runs
from flight.cli import main
from tests.made_up_runs import write_run, write_seeds

AWKWARD = ["=1+1", "50%_a&b#c", "[x]{y}$z$", r"\input{x}~^", "*α ≥ é|<", "007"]


def only(table):
    return table.frame()["mean"].tolist()


def test_cells_hold_the_mean_and_the_sample_standard_deviation(tmp_path):
    finals = [61.237, 58.5, 66.01]
    write_seeds(tmp_path, "run", finals)
    line = read_runs(tmp_path).table().frame().iloc[0]
    assert [line["mean"], line["std"], line["n"]] == pytest.approx(
        [np.mean(finals), np.std(finals, ddof=1), 3]
    )


def test_a_setting_spreads_across_columns(tmp_path):
    write_seeds(tmp_path, "a", [50, 52])
    write_seeds(tmp_path, "b", [60, 64], {"update.name": "fedema"})
    write_seeds(tmp_path, "c", [40, 40], {"partition.name": "classes"})
    assert read_runs(tmp_path).table(columns="partition").markdown(digits=1, bold=True).splitlines() == [
        "| update  | knn/top1: classes    | knn/top1: iid        |",
        "| ------- | -------------------- | -------------------- |",
        "| fedema  | not run              | **62.0 ± 2.8** (n=2) |",
        "| replace | **40.0 ± 0.0** (n=2) | 51.0 ± 1.4 (n=2)     |",
    ]


def test_the_score_is_the_last_rounds_unless_another_rule_is_asked_for(tmp_path):
    write_run(tmp_path / "run", [10, 80, 60, 40], key="test/top1", extra={"val/top1": [10, 20, 70, 70]})
    runs = read_runs(tmp_path)
    assert only(runs.table()) == [40]
    assert only(runs.table(last=2)) == [50]
    assert only(runs.table(last=9)) == [60]
    assert only(runs.table(round=1)) == [80]
    assert only(runs.table(best="val/top1")) == [60]


@pytest.mark.parametrize("key", ["test/top1", "knn/top1"])
def test_test_data_cannot_pick_the_round(tmp_path, key):
    write_run(tmp_path / "run", [10, 80, 40], key=key)
    with pytest.raises(SetupError, match="Test data picks no round"):
        read_runs(tmp_path).table(best=key)


def test_a_score_that_is_not_finite_at_the_end_is_a_gap(tmp_path):
    write_run(tmp_path / "run", [10, 80, None])
    assert "– (n=0, 1 without a score)" in read_runs(tmp_path).table().markdown()


def test_supervised_and_knn_scores_never_share_a_column(tmp_path):
    write_run(tmp_path / "a", [10, 50])
    write_run(tmp_path / "b", [10, 90], {"model.name": "supervised"}, key="test/top1")
    scored = read_runs(tmp_path).table().frame().dropna(subset="mean")
    assert scored[["label", "metric", "mean"]].to_numpy().tolist() == [
        ["byol", "knn/top1", 50],
        ["supervised", "test/top1", 90],
    ]


def test_rounds_and_megabytes_to_a_target(tmp_path):
    write_run(tmp_path / "a", [10, 50, 40, 70])
    write_run(tmp_path / "b", [10, 20, 30, 60], seed=1)
    runs = read_runs(tmp_path)
    assert only(runs.table(target=50)) == [65, 2, 4]
    assert "– (n=1, 1 never reached it)" in runs.table(target=65).markdown()


def test_costs_are_those_of_the_whole_run(tmp_path, capsys):
    write_run(tmp_path / "a", [10, 50, 70], extra={"time/round": [..., 1.5, 2], "time/evaluation": [9, 9, 9]})
    write_run(tmp_path / "b", [10, 20, 60], seed=1, extra={"time/round": [..., 3, 4.5]})
    assert only(read_runs(tmp_path).table(round=1, costs=True)) == [35, 4, 5.5]
    assert main(["compare", str(tmp_path), "--costs"]) == 0
    assert "| 4.00 ± 0.00 (n=2) | 5.50 ± 2.83 (n=2)" in capsys.readouterr().out


def test_an_untrained_run_costs_nothing_and_a_lost_round_is_no_saving(tmp_path):
    write_run(tmp_path / "untrained", [10])
    write_run(tmp_path / "gap", [10, 20, 60], extra={"time/round": [..., ..., 4.5]})
    assert only(read_runs(tmp_path / "untrained").table(costs=True)) == [10, 0, 0]
    assert "– (n=0, 1 without a score)" in read_runs(tmp_path / "gap").table(costs=True).markdown()


def test_a_loss_reaches_its_target_from_above(tmp_path):
    write_run(tmp_path / "run", [3.0, 2.0, 0.9, 0.5], key="test/loss")
    assert only(read_runs(tmp_path).table("test/loss", target=1)) == [0.5, 2, 4]


@pytest.fixture
def awkward(tmp_path):
    for index, name in enumerate(AWKWARD):
        for partition in ("iid", "by_class"):
            settings = {"update.name": name, "partition.name": partition}
            write_seeds(tmp_path, f"{index}{partition}", [-index, 2], settings)
    return read_runs(tmp_path)


def test_names_stay_text_in_a_spreadsheet(awkward):
    lines = list(csv.DictReader(io.StringIO(awkward.table(columns="partition").csv())))
    assert {line["label"] for line in lines} == {f"'{name}" for name in AWKWARD}
    assert {float(line["mean"]) for line in lines} == {(2 - index) / 2 for index in range(len(AWKWARD))}


def test_names_are_escaped_in_latex_and_markdown(awkward):
    table = awkward.table(columns="partition")
    assert r"50\%\_a\&b\#c & " in table.latex()
    assert r"\input" not in table.latex()
    assert {line.replace(r"\|", "").count("|") for line in table.markdown().splitlines()} == {4}


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles_as_it_is(awkward, tmp_path):
    tables = [awkward.table(columns="partition", target=1).latex(bold=True), awkward.table().latex()]
    (tmp_path / "paper.tex").write_text(
        "\n\n".join(
            [r"\documentclass{article}\usepackage{booktabs}\begin{document}", *tables, r"\end{document}"]
        )
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout


def test_a_name_that_pdflatex_cannot_set_is_refused(tmp_path):
    write_run(tmp_path / "run", [10, 50], {"update.name": "联邦"})
    with pytest.raises(SetupError, match="pdflatex cannot set"):
        read_runs(tmp_path).table().latex()
