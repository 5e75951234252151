import json
import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from threading import Barrier

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from flight import SetupError
from flight.analysis import read_runs
from flight.cli import main
from flight.data import load_images
from flight.experiment.evaluation import scores as evaluate_scores
from flight.experiment.evaluation.evaluate import evaluate_run
from flight.tracking import offline

TINY = (
    "data.limit=200 data.test_limit=100 data.size=8 backbone.widths=[8,16] clients=2 rounds=2 local.steps=2 "
    "local.batch_size=16 local.loop=lean save.every=1 knn.k=10 progress=false accelerator=cpu"
)
QUICK = ["protocol=linear", "epochs=20", "min_steps=0"]


def train(folder, *settings):
    given = dict(word.split("=", 1) for word in [*TINY.split(), "wandb.mode=disabled", *settings])
    assert main(["train", f"output={folder}", *map("=".join, given.items())]) == 0
    return folder


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    train(root / "shared", "seed=3", "partition.set_aside=0.1", "partition.holdout=0.2")
    train(root / "alone", "aggregator=local", "partition=classes", "partition.per_client=5")
    return root


@pytest.fixture
def runs(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "runs")


@pytest.fixture
def tasks(monkeypatch):
    """Records the (labelled, tested) images of every score, and computes none."""
    seen = []
    monkeypatch.setattr(
        evaluate_scores, "score", lambda _, *task: seen.append(task[:2]) or ({"top1": 50.0}, None)
    )
    return seen


def read(path):
    return json.loads(path.read_text())


def row(run, round):
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[round])


def test_knn_on_the_final_and_a_saved_encoder_repeats_the_monitors_score(runs):
    run = runs / "shared"
    final, early = (evaluate_run(run, ["protocol=knn", *more]) for more in ([], ["round=1"]))
    assert (final.name, early.name) == ("knn", "knn_round1")
    assert (final.top1, early.top1) == (row(run, 2)["knn/top1"], row(run, 1)["knn/top1"])
    assert final.top1 != early.top1
    with pytest.raises(SetupError, match="It has rounds 1, 2"):
        evaluate_run(run, ["protocol=knn", "round=7"])


@pytest.mark.parametrize("model", ["byol", pytest.param("moco", marks=pytest.mark.slow)])
def test_knn_on_the_projector_repeats_the_monitors_score(tmp_path, model):
    run = train(tmp_path / "run", f"model={model}", "knn.layer=projector", "rounds=1")
    assert evaluate_run(run, ["protocol=knn"]).top1 == row(run, 1)["knn/top1"]


def test_stand_alone_clients_are_scored_one_by_one(runs):
    metrics = evaluate_run(runs / "alone", ["protocol=knn"]).entry["metrics"]
    monitored = [row(runs / "alone", 2)[f"client/{client}/knn/top1"] for client in (0, 1)]
    assert [metrics[f"client/{client}/eval/knn/top1"] for client in (0, 1)] == monitored
    assert (metrics["eval/knn/top1"], metrics["eval/knn/top1_worst"]) == (fmean(monitored), min(monitored))
    (runs / "alone/clients/1.safetensors").unlink()
    with pytest.raises(SetupError, match="lacks the file of client 1"):
        evaluate_run(runs / "alone", QUICK)


def test_fine_tuning_learns_from_the_images_that_were_set_aside(runs, tasks):
    outcome = evaluate_run(runs / "shared", ["protocol=finetune"])
    data = load_images("digits", limit=200, test_limit=100, size=8, seed=3)
    aside = data.train.subset(read(runs / "shared/partition.json")["set_aside"])
    assert [part.fingerprint() for part in tasks[0]] == [aside.fingerprint(), data.test.fingerprint()]
    assert outcome.name == "finetune_10pct"
    assert outcome.entry["details"]["set_aside"]
    assert "not set aside" in str(evaluate_run(runs / "shared", ["protocol=finetune", "fraction=0.5"]))


def test_one_percent_of_few_labels_still_covers_every_class(runs, tasks):
    assert evaluate_run(runs / "alone", ["protocol=finetune"]).name == "finetune_1pct"
    assert sorted(tasks[0][0].labels.tolist()) == list(range(10))


def test_the_holdout_split_touches_no_test_image(runs, tasks):
    evaluate_run(runs / "shared", [*QUICK, "split=holdout"])
    train_set = load_images("digits", limit=200, size=8, seed=3).train
    partition = read(runs / "shared/partition.json")
    for client, task in enumerate(tasks):
        wanted = [train_set.subset(partition[part][client]) for part in ("assignment", "holdout")]
        assert [part.fingerprint() for part in task] == [part.fingerprint() for part in wanted]
    assert len(tasks) == 2
    with pytest.raises(SetupError, match=r"partition\.holdout"):
        evaluate_run(runs / "alone", [*QUICK, "split=holdout"])


def test_transfer_brings_other_images_to_the_backbones_form(runs, tmp_path):
    generator = np.random.default_rng(0)
    for name, low in (("dark", 0), ("light", 200)):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for index in range(10):
            pixels = generator.integers(low, low + 50, (20, 30, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(tmp_path / "photos" / name / f"{index}.png")
    outcome = evaluate_run(runs / "shared", [*QUICK, "data=folder", f"data.root={tmp_path / 'photos'}"])
    assert (outcome.name, outcome.top1, outcome.entry["details"]["tested"]) == ("linear_folder", 100, 4)


def test_transfer_refuses_folders_that_may_be_sites_or_classes(runs, tmp_path):
    for folder in ("cat/indoor", "cat/outdoor", "dog/indoor"):
        (tmp_path / "photos" / folder).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / "photos" / folder / "0.png")
    with pytest.raises(SetupError, match="ambiguous"):
        evaluate_run(runs / "shared", [*QUICK, "data=folder", f"data.root={tmp_path / 'photos'}"])


def test_changed_data_is_refused(runs):
    path = runs / "shared/summary.json"
    path.write_text(json.dumps(read(path) | {"source": "another"}))
    with pytest.raises(SetupError, match="not the images"):
        evaluate_run(runs / "shared", QUICK)


def test_a_result_is_skipped_if_there_and_never_replaced_unasked(runs, tasks):
    run = runs / "shared"
    assert [evaluate_run(run, ["protocol=linear"]).skipped for _ in range(2)] == [False, True]
    assert len(tasks) == 1
    with pytest.raises(SetupError, match=r"lr: was 0\.003, now 0\.1"):
        evaluate_run(run, ["protocol=linear", "lr=0.1"])
    evaluate_run(run, ["protocol=linear", "lr=0.1", "name=fast"])
    evaluate_run(run, ["protocol=linear", "lr=1e-2", "overwrite=true"])
    entries = read(run / "evaluations.json")
    assert {name: entry["settings"]["lr"] for name, entry in entries.items()} == {"linear": 0.01, "fast": 0.1}


def test_evaluation_follows_training_and_is_redone_when_the_run_goes_on(tmp_path):
    for rounds in (1, 2):
        run = train(tmp_path / "run", f"rounds={rounds}", "evaluate=[knn]", "local.schedule=constant")
        entry = read(run / "evaluations.json")["knn"]
        assert (entry["round"], entry["metrics"]["eval/knn/top1"]) == (rounds, row(run, rounds)["knn/top1"])


def test_evaluations_that_overlap_all_stay(runs, monkeypatch):
    together = Barrier(4, timeout=60)

    def compute(run, plan, request):
        together.wait()
        return {"protocol": "knn", "round": 2, "settings": plan.settings, "metrics": {}}

    monkeypatch.setattr(evaluate_scores, "compute_entry", compute)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: evaluate_run(runs / "shared", ["protocol=knn", f"name={name}"]), "abcd"))
    assert sorted(read(runs / "shared/evaluations.json")) == list("abcd")


def test_results_join_the_wandb_run(tmp_path):
    run = train(tmp_path / "run", "rounds=0", "wandb.mode=offline")
    outcome = evaluate_run(run, QUICK)
    records = list(offline.records(run / "wandb"))
    summary = {
        item.key or item.nested_key[0]: json.loads(item.value_json)
        for record in records
        for item in record.summary.update
    }
    assert summary["eval/linear/top1"] == outcome.top1
    assert json.loads(summary["evaluations"]) == read(run / "evaluations.json")
    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1


def test_the_command_scores_every_finished_run_and_compare_shows_them(runs, capsys):
    path = shutil.copytree(runs / "shared", runs / "stopped") / "summary.json"
    path.write_text(json.dumps(read(path) | {"status": "interrupted"}))
    assert main(["evaluate", str(runs), "protocol=finetune", "fraction=0.1", "epochs=2"]) == 0
    assert "stopped is left out" in capsys.readouterr().err
    stored = [read(path)["finetune_10pct"] for path in runs.glob("*/evaluations.json")]
    shown = read_runs(runs).table("finetune_10pct/top1").frame()["mean"]
    assert sorted(shown) == sorted(entry["metrics"]["eval/finetune_10pct/top1"] for entry in stored)
    assert len(shown) == 2
    assert main(["evaluate", str(runs / "stopped"), "protocol=knn"]) == 2


def test_one_damaged_run_does_not_stop_the_others(runs, capsys):
    (runs / "alone/clients/0.safetensors").write_bytes(b"cut")
    assert main(["evaluate", str(runs), "protocol=knn"]) == 2
    assert "0.safetensors" in capsys.readouterr().err
    assert "knn" in read(runs / "shared/evaluations.json")


def test_export_writes_the_chosen_backbone_and_replaces_nothing(runs, tmp_path, capsys):
    command = ["export", str(runs / "alone"), str(tmp_path / "out")]
    assert main(command) == 2
    assert "--client, from 0 to 1" in capsys.readouterr().err
    assert [main([*command, "--client=1", "--round=1"]) for _ in range(2)] == [0, 2]
    saved = load_file(runs / "alone/encoders/round-000001/1.safetensors")
    exported = runpy.run_path(str(tmp_path / "out/load_backbone.py"))["load"]().state_dict()
    assert len(exported) == 12
    assert all(torch.equal(value, saved[f"backbone.net.{name}"]) for name, value in exported.items())


def test_export_never_replaces_a_file_of_the_run(runs):
    final = runs / "shared/model.safetensors"
    before = final.read_bytes()
    assert main(["export", str(runs / "shared"), str(final), "--round=1", "--overwrite"]) == 2
    assert final.read_bytes() == before
