import json

import pytest

from flight import SetupError
from flight.analysis import read_runs
from tests.made_up_runs import cells, write_run, write_seeds


def test_runs_are_found_at_any_depth_and_once(tmp_path):
    write_run(tmp_path / "a/b/run", [10, 50])
    write_run(tmp_path / "other", [10, 60], seed=1)
    (tmp_path / "a/loop").symlink_to(tmp_path)
    (tmp_path / "tool").mkdir()
    (tmp_path / "tool/config.yaml").write_text("colour: blue\n")
    runs = read_runs(tmp_path, tmp_path / "other")
    assert list(cells(runs.table()).values()) == [(55, 2)]
    assert runs.notes == []


def test_a_replayed_round_replaces_the_first_attempt_and_a_torn_line_is_dropped(tmp_path):
    run = write_run(tmp_path / "run", [10, 50])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"round": 1, "knn/top1": 51}\n{"round": 2, "knn/to')
    assert read_runs(run).history()["knn/top1"].tolist() == [10, 51]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_files_saved_again_by_an_editor_read_the_same(tmp_path, encoding, newline):
    run = write_run(tmp_path / "run", [10, 50], linear=70)
    before = repr(read_runs(run).table(["knn/top1", "linear/top1"]))
    for path in run.iterdir():
        path.write_text(path.read_text(), encoding=encoding, newline=newline)
    assert repr(read_runs(run).table(["knn/top1", "linear/top1"])) == before


def test_a_run_that_claims_to_be_finished_but_lacks_rounds_has_no_score(tmp_path):
    run = write_seeds(tmp_path, "run", [50, 60])[1]
    (run / "metrics.jsonl").write_text("".join((run / "metrics.jsonl").read_text().splitlines(True)[:2]))
    table = read_runs(tmp_path).table()
    assert "50.00 (n=1, 1 unfinished)" in table.markdown()
    assert "lacks 1 of rounds 0 to 2" in table.notes[0]


def test_a_run_killed_before_its_first_row_is_a_gap(tmp_path):
    run = write_seeds(tmp_path, "run", [50, 60])[1]
    (run / "metrics.jsonl").unlink()
    (run / "summary.json").unlink()
    assert "50.00 (n=1, 1 unfinished)" in read_runs(tmp_path).table().markdown()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metrics.jsonl", 'oops\n{"round": 1}\n', "line 1 is not JSON"),
        ("metrics.jsonl", '{"knn/top1": 1}\n', "names no round"),
        ("summary.json", "{", "summary.json is damaged"),
        ("summary.json", json.dumps({"format": 2}), "Upgrade flight"),
        ("config.yaml", "a: [", "config.yaml is damaged"),
        ("evaluations.json", '{"linear": 3}', "linear is damaged"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content, message):
    (write_run(tmp_path / "run", [10, 50]) / name).write_text(content)
    with pytest.raises(SetupError, match=message):
        read_runs(tmp_path)


def test_a_folder_without_runs_is_refused(tmp_path):
    with pytest.raises(SetupError, match="holds no runs"):
        read_runs(tmp_path)
    with pytest.raises(SetupError, match="is not a folder"):
        read_runs(tmp_path / "absent")
