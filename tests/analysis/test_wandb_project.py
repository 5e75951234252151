import inspect
import json
from types import SimpleNamespace

import pytest
import wandb
import yaml
from wandb.apis.public import Run

from flight import SetupError
from flight.analysis import read_runs, read_wandb
from tests.made_up_runs import write_run, write_seeds


def as_served(folder, state="finished"):
    """A run as the public API gives it: rows padded with nulls, and only the real class's arguments."""
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    padding = dict.fromkeys(key for row in rows for key in row)
    summary = json.loads((folder / "summary.json").read_text())
    served = {"status": summary["status"], "source": summary["source"]}
    if (folder / "evaluations.json").exists():
        served["evaluations"] = (folder / "evaluations.json").read_text()

    def scan_history(**options):
        assert not inspect.signature(Run.scan_history).bind(None, **options).arguments.get("keys")
        yield from (padding | row | {"_step": step} for step, row in enumerate(run.rows))

    config = yaml.safe_load((folder / "config.yaml").read_text())
    run = SimpleNamespace(
        id=folder.name,
        state=state,
        config=config,
        summary_metrics=served,
        scan_history=scan_history,
        rows=rows,
    )
    return run


def api_of(*runs):
    def listing(*arguments, **options):
        inspect.signature(wandb.Api.runs).bind(None, *arguments, **options)
        return iter(runs)  # the real listing fetches its pages as it is iterated

    return SimpleNamespace(runs=listing)


def test_a_project_gives_the_same_table_as_its_folders(tmp_path):
    folders = write_seeds(tmp_path, "a", [50, 54], linear=70)
    folders += write_seeds(tmp_path, "b", [60, 61], {"update.name": "fedema"}, linear=75)
    foreign = SimpleNamespace(id="other", config={}, summary_metrics={})
    served = read_wandb("team/flight", api=api_of(*map(as_served, folders), foreign))
    metrics = ["knn/top1", "linear/top1"]
    assert served.table(metrics, target=50).csv() == read_runs(tmp_path).table(metrics, target=50).csv()
    assert served.notes == ["team/flight/other is left out: it is not a flight run."]


def test_history_is_whole_and_a_replayed_round_counts_once(tmp_path):
    run = as_served(write_run(tmp_path / "run", [at if at % 10 == 0 else ... for at in range(1201)]))
    run.rows[600:600] = run.rows[590:600]
    runs = read_wandb("team/flight", api=api_of(run))
    assert runs.history()["round"].tolist() == list(range(1201))
    assert runs.table(last=20).frame()["mean"].tolist() == [1195]


def test_a_crashed_run_and_a_half_synced_one_are_gaps(tmp_path):
    good, half = map(as_served, write_seeds(tmp_path, "a", [50, 90]))
    half.rows.pop()
    crashed = as_served(
        write_run(tmp_path / "b", [10, 99], {"rounds": 2}, seed=2, status="running"), "crashed"
    )
    table = read_wandb("team/flight", api=api_of(good, half, crashed)).table()
    assert "50.00 (n=1, 1 unfinished, 1 failed)" in table.markdown()


def test_an_empty_project_is_refused():
    with pytest.raises(SetupError, match="no flight runs"):
        read_wandb("team/flight", api=api_of())
