"""What is done with a finished run: starting another from it, loading it, predicting and exporting."""

import csv
import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file
from torchvision.transforms.functional import to_tensor

import flight
from flight import SetupError
from flight.analysis import read_runs
from flight.analysis.escaping import class_cell
from flight.cli import main
from flight.config.naming import group_name
from flight.data import load_images
from flight.evaluation.encoders import rebuild
from flight.models import BYOL, Backbone, MoCo, Supervised
from flight.runfolder.weights import save_model
from tests.tiny import assert_same, copied, encoder_model, federation, images, rows_of, summary_of, under

SMALL = """data=folder partition=natural rounds=1 local.steps=2 local.batch_size=4 knn.k=3 progress=false
accelerator=cpu wandb.mode=disabled"""
CLASSES = ["007", "=cat", "dog"]
NETWORK = """
import torch
class Mine(torch.nn.Sequential):
    def __init__(self, channels, size, width):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(channels * size * size, 6), torch.nn.BatchNorm1d(6))
        self.width = width
        self.register_buffer("shift", torch.rand(1), persistent=False)

    def forward(self, images):
        return super().forward(images - self.shift)
"""


def draw(folder, count, seed):
    for label, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = np.random.default_rng([seed, label, number]).integers(
                150, size=(8, 8, 3), dtype=np.uint8
            )
            pixels[..., label] += 60
            Image.fromarray(pixels).save(folder / name / f"{number}.png")


def command(root, output, *settings):
    given = dict(word.split("=", 1) for word in [*SMALL.split(), f"data.root={root / 'sites'}", *settings])
    return ["train", f"output={output}", *map("=".join, given.items())]


def train(root, output, *settings):
    assert main(command(root, output, *settings)) == 0
    return output


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("stored")
    for seed, site in enumerate(("bern", "oslo")):
        draw(root / "sites" / site, 10, seed)
    draw(root / "new", 2, 9)
    train(root, root / "ssl", "backbone.widths=[4,6]", "model.hidden=8", "model.out=4")
    train(root, root / "tuned", "model=supervised", f"init={root / 'ssl'}")
    train(root, root / "personal", "model=supervised", "model.private_head=true", f"init={root / 'ssl'}")
    return root


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def tensors(folder, paths):
    return torch.stack([to_tensor(Image.open(folder / path)) for path in paths])


def backbone_of(run, prefix="backbone"):
    return under(prefix, load_file(run / "model.safetensors"))


def probabilities(frame):
    return torch.tensor(frame.filter(like="p_").to_numpy()).float()


def test_init_takes_the_weights_the_architecture_and_the_normalisation(root, tmp_path):
    other = shutil.copytree(root / "sites", tmp_path / "sites", ignore=shutil.ignore_patterns("[0-4].png"))
    run = train(other.parent, tmp_path / "run", "model=supervised", f"init={root / 'ssl'}", "rounds=0")
    assert_same(backbone_of(run), backbone_of(root / "ssl", "encoder.backbone"))
    assert flight.load_backbone(run).architecture == flight.load_backbone(root / "ssl").architecture
    assert yaml.safe_load((run / "config.yaml").read_text())["backbone"]["widths"] == [4, 6]


@pytest.mark.parametrize("loop", ["lean", "lightning"])
def test_freeze_trains_the_head_alone(root, tmp_path, loop):
    words = [
        "model=supervised",
        f"init={root / 'ssl'}",
        "backbone.freeze=true",
        "rounds=2",
        f"local.loop={loop}",
    ]
    run = train(root, tmp_path / "run", *words)
    assert_same(backbone_of(run), backbone_of(root / "ssl", "encoder.backbone"))
    assert len({row["test/loss"] for row in rows_of(run)}) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("backbone=mlp", "which has backbone=cnn"),
        ("backbone.widths=[4]", "Leave it out"),
        ("data.size=16", "takes data.size=8"),
        ("backbone.freeze=true", "use model=supervised"),
        ("init=absent", "init needs a finished run"),
        ("evaluate=[knn] data.test_fraction=0", "could not follow the training"),
    ],
)
def test_what_cannot_be_done_is_refused_before_training(root, tmp_path, capsys, words, message):
    assert main(command(root, tmp_path / "run", f"init={root / 'ssl'}", *words.split())) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_run_does_not_replace_the_one_that_it_starts_from(root):
    assert main([*command(root, root / "ssl", f"init={root / 'ssl'}"), "--overwrite"]) == 2


def test_a_run_continues_with_its_weights_wherever_they_lie_and_with_no_others(root, tmp_path, capsys):
    for name, seed in (("first", 0), ("moved, (2)", 0), ("other", 1)):
        torch.manual_seed(seed)
        save_file(
            {key: value.contiguous() for key, value in Backbone("cnn").net.state_dict().items()},
            tmp_path / f"{name}.safetensors",
        )

    def status(name, rounds):
        words = ["model=supervised", f"backbone.weights={tmp_path / name}.safetensors", f"rounds={rounds}"]
        return main(command(root, tmp_path / "run", *words))

    assert [status("first", 1), status("moved, (2)", 2)] == [0, 0]
    (tmp_path / "other.safetensors").replace(tmp_path / "first.safetensors")
    assert status("first", 3) == 2
    assert "backbone.weights_hash" in capsys.readouterr().err


def held_out(run):
    return set(json.loads((run / "partition.json").read_text())["data"]["holdout"]["files"])


def test_test_images_that_an_earlier_run_trained_on_are_counted_also_later(root, tmp_path, capsys):
    assert "trained_on" not in summary_of(root / "tuned")
    second = train(root, tmp_path / "second", "model=supervised", f"init={root / 'ssl'}", "seed=1")
    count = len(held_out(second) - held_out(root / "ssl"))
    assert summary_of(second)["trained_on"]["test"] == count > 0
    assert f"trained on {count} of the 12 images" in capsys.readouterr().err
    with pytest.warns(UserWarning, match=f"trained on {count} of the 12"):
        flight.evaluate_run(second, ["protocol=knn"])
    third = train(root, tmp_path / "third", "model=supervised", f"init={second}", "seed=1")
    assert summary_of(third)["trained_on"]["test"] == count


def test_images_in_another_form_cannot_be_vouched_for(root, tmp_path, capsys):
    run = train(root, tmp_path / "run", "model=supervised", f"init={root / 'ssl'}", "data.fit=pad")
    assert "cannot tell whether" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="cannot tell whether"):
        flight.evaluate_run(run, ["protocol=knn"])


def test_in_python_a_loaded_backbone_learns_on_and_knows_what_it_has_seen(root):
    backbone = flight.load_backbone(root / "ssl")
    assert not backbone.training
    data = load_images("folder", root=root / "sites", layout="site/class")
    clients, seen = [data.test], data.train.subset(range(5))
    with pytest.warns(UserWarning, match="trained on 5 of the 5 images"):
        result = flight.Federation(Supervised(backbone, 3), clients, test_data=seen, progress=False).fit(1)
    before, after = copied(backbone), copied(result.model.backbone)
    assert not any(torch.equal(before[name], after[name]) for name in before)


def test_load_model_gives_all_of_a_runs_tensors(root):
    for run in ("ssl", "tuned"):
        model = flight.load_model(root / run)
        assert_same(copied(model), load_file(root / run / "model.safetensors"))
        assert not any(layer.training for layer in model.modules())
    assert model.class_names == CLASSES


@pytest.mark.parametrize(("kind", "options"), [(BYOL, {"predictor": "linear"}), (MoCo, {"queue": 8})])
def test_load_model_rebuilds_flights_models_of_a_python_run(kind, options, tmp_path):
    result = federation(encoder_model(kind, **options), make=images, output=tmp_path).fit(1)
    assert_same(copied(flight.load_model(tmp_path)), copied(result.model))


def test_predict_writes_the_models_probabilities_and_keeps_names_as_text(root, tmp_path, capsys):
    words = [
        "predict",
        str(root / "tuned"),
        str(root / "new"),
        "--out",
        str(tmp_path / "p.csv"),
        "--batch-size=4",
    ]
    assert main(words) == 0
    assert "6/6" in capsys.readouterr().err
    rows = table(tmp_path / "p.csv")
    assert list(rows[0]) == ["path", "label", "p_007", "p_=cat", "p_dog"]
    assert [row["path"] for row in rows[::2]] == ["007/0.png", "'=cat/0.png", "dog/0.png"]
    logits = flight.load_model(root / "tuned")(
        tensors(root / "new", [row["path"].lstrip("'") for row in rows])
    )
    written = torch.tensor([[float(row[f"p_{name}"]) for name in CLASSES] for row in rows])
    torch.testing.assert_close(written, logits.softmax(dim=1))
    assert [row["label"] for row in rows] == [["'007", "'=cat", "dog"][at] for at in logits.argmax(dim=1)]
    assert [main(words), main([*words, "--overwrite"])] == [2, 0]


def test_an_encoder_predicts_features(root):
    frame = flight.predict(root / "ssl", root / "new/dog/1.png")
    assert list(frame) == ["path", *(f"feature_{number}" for number in range(6))]
    expected = flight.load_backbone(root / "ssl")(tensors(root / "new/dog", frame["path"]))
    torch.testing.assert_close(torch.tensor(frame.iloc[:, 1:].to_numpy()), expected)


def test_a_personal_model_is_picked_by_name_or_id(root):
    with pytest.raises(SetupError, match="from 0 to 1, or one of bern, oslo"):
        flight.predict(root / "personal", root / "new")
    first, second, named = (
        flight.predict(root / "personal", root / "new", client=at) for at in (0, "1", "oslo")
    )
    assert second.equals(named)
    assert not first.equals(second)
    own = under("backbone", load_file(root / "personal/clients/1.safetensors"))
    assert_same(copied(flight.load_backbone(root / "personal")), own)


def test_a_personalising_run_predicts_with_its_global_model_or_with_a_clients(root, tmp_path):
    run = train(root, tmp_path / "run", "model=supervised", f"init={root / 'ssl'}", "personal=finetune")
    for client, file in ((None, "model"), ("oslo", "clients/1")):
        model = flight.load_model(run, client=client)
        assert_same(copied(model), load_file(run / f"{file}.safetensors"))
        frame = flight.predict(run, root / "new", client=client)
        torch.testing.assert_close(
            probabilities(frame), model(tensors(root / "new", frame["path"])).softmax(1)
        )


def test_an_unseen_site_stays_out_of_a_later_evaluation_and_must_be_unseen_by_both_runs(root, tmp_path):
    run = train(root, tmp_path / "run", f"init={root / 'ssl'}", "partition.unseen=[oslo]")
    assert summary_of(run)["trained_on"]["unseen"] == 24
    outcome = flight.evaluate_run(run, ["protocol=knn"])
    assert [outcome.entry["details"][count] for count in ("labelled", "tested")] == [24, 6]
    assert outcome.top1 == rows_of(run)[-1]["knn/top1"]


def test_a_site_that_took_part_in_the_earlier_run_is_not_unseen_though_its_test_images_are(tmp_path, capsys):
    for seed, folder in enumerate(("bern/train", "bern/test", "oslo/train", "oslo/test")):
        draw(tmp_path / "sites" / folder, 2, seed)
    first = train(tmp_path, tmp_path / "first", "rounds=0")
    train(tmp_path, tmp_path / "run", "rounds=0", f"init={first}", "partition.unseen=[oslo]")
    assert "oslo took part in" in capsys.readouterr().err


def test_a_broken_image_is_refused_or_left_out_by_name(root, tmp_path):
    new = shutil.copytree(root / "new", tmp_path / "new")
    (new / "007/0.png").write_bytes(b"cut")
    assert main(["predict", str(root / "tuned"), str(new), "--out", str(tmp_path / "p.csv")]) == 2
    assert list(tmp_path.iterdir()) == [new]
    with pytest.warns(UserWarning, match="007/0.png"):
        frame = flight.predict(root / "tuned", new, skip_unreadable=True)
    whole = flight.predict(root / "tuned", root / "new")[1:]
    assert list(frame["path"]) == list(whole["path"])
    torch.testing.assert_close(probabilities(frame), probabilities(whole))


def exported_probabilities(loader, folder, paths):
    loaded = runpy.run_path(str(loader))
    assert "flight" not in loader.read_text()
    inputs = torch.stack([loaded["preprocess"](Image.open(folder / path)) for path in paths])
    return loaded["CLASSES"], loaded["load"]().eval()(inputs).softmax(dim=1)


@pytest.mark.parametrize(
    "words",
    [
        "backbone=cnn data.fit=pad data.size=12",
        "backbone=timm backbone.arch=test_vit data.size=32 data.channels=1",
        "backbone=torchvision backbone.arch=mnasnet0_5 data.size=32 rounds=0",
    ],
)
def test_the_exported_classifier_predicts_as_flight_does_and_the_backbone_loads_again(root, tmp_path, words):
    if "timm" in words:
        pytest.importorskip("timm")
    run = train(root, tmp_path / "run", "model=supervised", *words.split())
    flight.export_run(run, tmp_path / "out")
    frame = flight.predict(run, root / "new")
    classes, found = exported_probabilities(tmp_path / "out/load_classifier.py", root / "new", frame["path"])
    assert classes == CLASSES
    torch.testing.assert_close(found, probabilities(frame))
    weights = f"backbone.weights={tmp_path / 'out/backbone.safetensors'}"
    again = train(root, tmp_path / "again", "model=supervised", *words.split(), weights, "rounds=0", "seed=1")
    assert flight.load_backbone(again).architecture == flight.load_backbone(run).architecture
    assert_same(backbone_of(again), backbone_of(run))


def test_an_export_without_the_head_says_so(root, tmp_path):
    run = train(root, tmp_path / "run", "model=supervised", "rounds=2", "save.every=1")
    with pytest.warns(UserWarning, match="without the head"):
        assert len(flight.export_run(run, tmp_path / "out", round=1)) == 3


@pytest.fixture
def conf(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "conf/backbone").mkdir(parents=True)
    (tmp_path / "conf/backbone/mine.yaml").write_text("_target_: stored_network.Mine\nwidth: 6\n")
    (tmp_path / "stored_network.py").write_text(NETWORK)
    yield ["--config-dir", str(tmp_path / "conf")]
    sys.modules.pop("stored_network", None)


def test_a_users_backbone_is_evaluated_tuned_predicted_with_and_exported(root, tmp_path, conf):
    first, run = tmp_path / "first", tmp_path / "run"
    assert main([*command(root, first, "backbone=mine", "evaluate=[knn]"), *conf]) == 0
    assert flight.evaluate_run(first, ["protocol=knn"]).top1 == rows_of(first)[-1]["knn/top1"]
    assert main([*command(root, run, "model=supervised", f"init={first}"), *conf]) == 0
    sys.path[:] = [place for place in sys.path if not Path(place).is_relative_to(tmp_path)]
    del sys.modules["stored_network"]
    with pytest.raises(SetupError, match="--config-dir"):
        flight.predict(run, root / "new")
    frame = flight.predict(run, root / "new", config_dirs=conf[1:])
    assert main(["export", str(run), str(tmp_path / "out/mine.pt"), *conf]) == 0
    (tmp_path / "stored_network.py").unlink()
    del sys.modules["stored_network"]
    for count in (1, 6):
        paths = frame["path"][:count]
        _, found = exported_probabilities(tmp_path / "out/load_mine_classifier.py", root / "new", paths)
        torch.testing.assert_close(found, probabilities(frame)[:count])


def test_a_users_backbone_that_was_edited_or_misstates_its_width_is_refused(root, tmp_path, conf, capsys):
    assert main([*command(root, tmp_path / "run", "backbone=mine", "backbone.width=7"), *conf]) == 2
    assert "gives 6 features" in capsys.readouterr().err
    assert main([*command(root, tmp_path / "run", "backbone=mine", "rounds=0"), *conf]) == 0
    (tmp_path / "stored_network.py").write_text(NETWORK.replace("images - self", "2 * images + self"))
    del sys.modules["stored_network"]
    with pytest.raises(SetupError, match="has been edited"):
        flight.load_backbone(tmp_path / "run")


def test_a_file_that_does_not_describe_a_users_backbone_is_rebuilt_from_the_settings(root, tmp_path, conf):
    run = tmp_path / "run"
    assert main([*command(root, run, "backbone=mine"), *conf]) == 0
    model = flight.load_model(run)
    del model.backbone.architecture
    save_model(run / "model.safetensors", model, 1)
    assert flight.evaluate_run(run, ["protocol=knn"]).top1 == rows_of(run)[-1]["knn/top1"]


def test_a_run_folder_cannot_name_a_library_function_to_call():
    with pytest.raises(SetupError, match="does not call it"):
        rebuild({"_target_": "os.getcwd", "arguments": {}})


def test_a_python_run_with_a_backbone_of_its_own_needs_one_like_it(root, tmp_path):
    def mine():
        network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 5))
        network.width = 5
        return network

    data = load_images("folder", root=root / "sites", layout="site/class")
    options = {"output": tmp_path, "class_names": data.classes, "progress": False}
    result = flight.Federation(Supervised(mine(), 3), [data.train], **options).fit(1)
    with pytest.raises(SetupError, match="as `backbone`"):
        flight.predict(tmp_path, root / "new")
    frame = flight.predict(tmp_path, root / "new", backbone=mine())
    assert list(frame)[2:] == [f"p_{name}" for name in CLASSES]
    torch.testing.assert_close(
        probabilities(frame), result.model(tensors(root / "new", frame["path"])).softmax(1)
    )
    words = ["protocol=knn", "k=1", "data=folder", f"data.root={root / 'new'}", "data.test_fraction=0.5"]
    assert flight.evaluate_run(tmp_path, words, backbone=mine()).entry["details"]["tested"] == 3


def test_seeds_that_start_from_their_own_seed_of_one_experiment_are_pooled(root, tmp_path):
    def stage(name, seed, *words):
        return train(root, tmp_path / name / str(seed), "rounds=0", f"seed={seed}", *words)

    def sizes(*names):
        runs = read_runs(*(tmp_path / name for name in names))
        return sorted(len(experiment.runs) for experiment in runs._experiments)

    for seed in (0, 1):
        first = stage("first", seed, "model=supervised")
        second = stage("paired", seed, "model=supervised", f"init={first}")
        stage("third", seed, "model=supervised", f"init={second}")
        stage("shared", seed, "model=supervised", f"init={tmp_path / 'first/0'}")
    stage("mixed", 1, "model=supervised", f"init={stage('other', 1, 'model=supervised', 'local.lr=0.5')}")
    assert sizes("paired") == sizes("shared") == sizes("third") == [2]
    assert sizes("paired", "third", "mixed") == [1, 2, 2]
    assert sizes("paired/0", "mixed") == sizes("paired/1", "shared/1") == [1, 1]
    configs = [yaml.safe_load((tmp_path / f"paired/{seed}/config.yaml").read_text()) for seed in (0, 1)]
    assert len(set(map(group_name, configs))) == 1


def test_leaving_one_site_out_shows_the_unseen_score_and_names_sites_without_test_images(tmp_path, capsys):
    for seed, folder in enumerate(("bern/train", "bern/test", "lima/train", "oslo/train")):
        draw(tmp_path / "sites" / folder, 2, seed)
    run = train(tmp_path, tmp_path / "run", "model=supervised", "rounds=0", "partition.unseen=[oslo]")
    assert "the worst site's score: lima\n" in capsys.readouterr().err
    assert f"| {rows_of(run)[-1]['unseen/top1']:.2f} (n=1)" in (text := read_runs(run).table().markdown())
    assert "unseen/top1" in text


def test_a_site_that_is_scored_on_all_its_images_is_named_if_it_took_part_earlier(root, tmp_path, capsys):
    train(root, tmp_path / "run", "rounds=0", f"init={root / 'ssl'}", "partition.unseen=[oslo]")
    assert "oslo took part in" in capsys.readouterr().err


def test_a_label_is_bare_unless_a_spreadsheet_would_change_it():
    bare = ["0", "3", "-1", "12345678901", "0_normal", "2-mild", "benign", "T1", "may", "marker 1"]
    marked = [
        "007",
        "1e5",
        "=x",
        "1.50",
        "+1",
        "-0",
        "123456789012",
        "3 March",
        "Mar-1",
        "3pm",
        "true",
        "-a_b",
    ]
    assert list(map(class_cell, bare + marked)) == bare + [f"'{name}" for name in marked]


def test_arrays_are_predicted_as_they_were_scored(tmp_path):
    pixels, labels = (
        np.random.default_rng(0).integers(256, size=(24, 8, 8), dtype=np.uint8),
        np.arange(12) % 3,
    )
    file, out = tmp_path / "set.npz", tmp_path / "p.csv"
    np.savez(file, train_images=pixels[:12], train_labels=labels, test_images=pixels[12:], test_labels=labels)
    words = ["model=supervised", "data=arrays", f"data.root={file}", "partition=iid", "clients=2"]
    run = train(tmp_path, tmp_path / "run", *words)
    np.savez(file, test_images=pixels[12:])
    assert main(["predict", str(run), str(file), "--out", str(out)]) == 0
    rows = table(out)
    assert [row["path"] for row in rows] == [f"test_images[{index}]" for index in range(12)]
    assert {row["label"] for row in rows} <= {"0", "1", "2"}
    loss = -np.mean([np.log(float(row[f"p_{label}"])) for row, label in zip(rows, labels, strict=True)])
    assert loss == pytest.approx(rows_of(run)[-1]["test/loss"], abs=1e-5)


def test_a_backbone_that_cannot_be_traced_is_announced_before_training(root, tmp_path, conf, capsys):
    branching = NETWORK.replace("images - self.shift", "images if images.sum() > 0 else -images")
    (tmp_path / "stored_network.py").write_text(branching)
    words = command(root, tmp_path / "run", "backbone=mine")[1:]
    assert main(["inspect", *words, *conf, "--pictures", str(tmp_path)]) == 0
    assert "`flight export` will refuse" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("written", "words", "expected"),
    [
        ("", [], {}),
        ("weights: null\n", [], {"weights": None}),
        ("weights: mine\n", ["backbone.freeze=true"], {"weights": "mine", "freeze": True}),
    ],
)
def test_a_users_backbone_gets_weights_and_freeze_through_kwargs(
    root, tmp_path, conf, written, words, expected
):
    network = NETWORK.replace("width):", "width, **more):").replace(
        "self.width = width", "self.more = more; self.width = 6"
    )
    (tmp_path / "stored_network.py").write_text(network)
    (tmp_path / "conf/backbone/mine.yaml").write_text(f"_target_: stored_network.Mine\nwidth: 6\n{written}")
    words = command(root, tmp_path / "run", "backbone=mine", "model=supervised", *words)[1:]
    assert flight.build(words, config_dirs=conf[1:]).clients.model.backbone.more == expected


def test_the_backbone_is_exported_although_the_users_model_is_gone(root, tmp_path):
    run = shutil.copytree(root / "tuned", tmp_path / "run")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("flight.models.Supervised", "absent_module.Mine"))
    with pytest.warns(UserWarning, match="only its backbone is exported.*--config-dir"):
        assert len(flight.export_run(run, tmp_path / "out")) == 3


def test_reading_literally_keeps_a_runs_name_and_is_offered_when_its_data_differ(root, tmp_path, capsys):
    files = sorted((root / "new").rglob("*.png"))
    rows = [f"{file},{number % 2},{1 - number % 2}" for number, file in enumerate(files)]
    (tmp_path / "table.csv").write_text("\n".join(["path,cat,dog", *rows]))
    data = ["data=manifest", f"data.root={tmp_path / 'table.csv'}", "partition=iid", "clients=1"]
    assert flight.build(data).folder == flight.build([*data, "data.literal=true"]).folder
    train(root, tmp_path / "run", *data, "data.literal=true")
    assert main(command(root, tmp_path / "run", *data, "rounds=2")) == 2
    assert "as data.literal=true does" in capsys.readouterr().err
