import json
import subprocess
import sys
import tarfile

import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file

from flight.cli import main
from flight.experiment.evaluation import scores
from flight.tracking import offline
from tests.tiny import assert_same, rows_of, summary_of, under

TINY = (
    "data.limit=60 data.test_limit=30 data.size=8 backbone.widths=[4] local.steps=1 local.loop=lean clients=2"
)
TINY += " rounds=1 wandb.mode=disabled accelerator=cpu"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flight(command, line="", *words):
    return main([command, *TINY.split(), *line.split(), *words])


def test_a_run_leaves_its_folder_says_where_and_is_not_repeated(tmp_path, capsys):
    assert flight("train", "update=fedema wandb.mode=offline") == 0
    (folder,) = (tmp_path / "runs").iterdir()
    out, err = capsys.readouterr()
    assert out.splitlines()[-1] == f"The results are in runs/{folder.name}"
    assert "round 1/1  2 clients  train/loss" in err
    assert "\x1b" not in err
    assert [row["round"] for row in rows_of(folder)] == [0, 1]
    assert summary_of(folder)["last"]["knn/top1"] == rows_of(folder)[1]["knn/top1"]
    assert yaml.safe_load((folder / "config.yaml").read_text())["update"]["encoder"] == "fedema"
    assert sum(json.loads((folder / "partition.json").read_text())["sizes"]) == 60
    assert any(key.startswith("pictures/partition") for key in next(offline.history(folder / "wandb")))

    assert flight("train", "update=fedema") == 0
    assert capsys.readouterr().out.startswith("Already finished")


def test_a_terminal_gets_a_bar_with_rounds_clients_scores_and_time_left(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    flight("train", "model=supervised rounds=2")
    shown = capsys.readouterr().err
    assert all(word in shown for word in ("rounds", "clients", "2/2", "test/top1", "━"))
    assert "round 1/2" not in shown


def test_methods_with_one_seed_share_the_partition_and_the_backbone_and_seeds_do_not(tmp_path):
    def start(line):
        assert flight("train", f"rounds=0 partition=dirichlet {line} output={line}") == 0
        tensors = load_file(tmp_path / line / "model.safetensors")
        return under("backbone", tensors) or under("encoder.backbone", tensors), (
            tmp_path / line / "partition.json"
        )

    (byol, dealt), (supervised, same), (other, different) = map(
        start, ["model=byol", "model=supervised", "seed=1"]
    )
    assert_same(byol, supervised)
    assert not torch.equal(byol["net.0.weight"], other["net.0.weight"])
    assert dealt.read_text() == same.read_text() != different.read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("clients_per_round=20", "there are 2 clients"),
        ("model=supervised update=fedema", "update=replace"),
        ("update.encoder=onlin", "Did you mean online"),
        ("data=folder", "data.root"),
        ("early_stopping.patience=2", "partition.holdout"),
    ],
)
def test_bad_settings_give_one_message_and_status_2_before_any_training(line, message, tmp_path, capsys):
    assert flight("train", line) == 2
    err = capsys.readouterr().err
    assert message in err.splitlines()[-1]
    assert "Traceback" not in err
    assert not list(tmp_path.glob("runs/*/checkpoints/round-*"))


@pytest.mark.parametrize(
    "words", [["--help"], ["train", "--help"], ["train", "ruonds=1"], ["train", "--show"]]
)
def test_help_and_misspelt_settings_import_no_torch(words):
    code = "import sys, atexit, flight.cli; atexit.register(lambda: print({'torch', 'lightning'} & set(sys.modules)))"
    done = subprocess.run(
        [sys.executable, "-c", f"{code}; sys.exit(flight.cli.main())", *words], capture_output=True
    )
    assert (done.returncode, done.stdout.splitlines()[-1]) == (2 if "ruonds=1" in words else 0, b"set()")


def test_a_sweep_goes_on_past_a_failed_cell_and_skips_finished_ones(tmp_path, capsys):
    sweep = "-m model=supervised,byol update=fedema seed=0,1 output=sweep"
    assert flight("train", sweep, "--cell", "3") == 0
    (folder,) = (tmp_path / "sweep").iterdir()
    assert folder.name.startswith("byol-fedema-digits-iid-seed1-")
    capsys.readouterr()
    assert flight("train", sweep) == 2
    out, err = capsys.readouterr()
    assert "2 of 4 cells are finished" in err
    assert "Failed: cell 1 model=supervised seed=1" in err
    assert (out.count("Already finished"), out.count("Finished")) == (1, 1)
    assert flight("train", sweep, "--cell", "4") == 2
    assert flight("train", "-m threads=1,2") == 2
    assert "same experiment" in capsys.readouterr().err


def test_a_named_folder_refuses_other_settings_and_lists_them(capsys):
    flight("train", "model=supervised output=mine")
    assert flight("train", "model=supervised output=mine local.lr=0.5") == 2
    assert "local.lr: was 0.05, now 0.5" in capsys.readouterr().err


def test_evaluation_can_follow_training(tmp_path):
    assert flight("train", "evaluate=[knn] output=run") == 0
    scores = json.loads((tmp_path / "run" / "evaluations.json").read_text())["knn"]["metrics"]
    assert scores["eval/knn/top1"] == pytest.approx(rows_of(tmp_path / "run")[-1]["knn/top1"])


@pytest.fixture
def photos(tmp_path):
    root, generator = tmp_path / "my photos, été ${a}", torch.Generator().manual_seed(0)
    for site in ("[red]", "b"):
        for name in ("$x$", "dog"):
            (root / site / name).mkdir(parents=True)
            for index in range(6):
                pixels = torch.randint(256, (8, 8, 3), dtype=torch.uint8, generator=generator)
                Image.fromarray(pixels.numpy()).save(root / site / name / f"{index}.png")
    return ["data=folder", f"data.root={root}", "partition=natural", "~data.limit", "~data.test_limit"]


def test_inspect_shows_names_as_text_saves_pictures_and_trains_nothing(photos, tmp_path, capsys):
    assert flight("inspect", "--pictures seen", *photos) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["client", "total", "$x$", "dog"] in lines
    assert {line[0] for line in lines if line} >= {"[red]", "Model:", "Traffic:", "Disk:"}
    assert sorted(path.name for path in (tmp_path / "seen").iterdir()) == ["pairs.png", "partition.png"]
    assert not (tmp_path / "runs").exists()


def test_odd_names_train_and_a_changed_image_does_not_resume(photos, tmp_path, capsys):
    assert flight("train", "model=supervised output=run", *photos) == 0
    root = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["data"]["root"]
    assert root == photos[1].removeprefix("data.root=")
    Image.new("RGB", (8, 8)).save(f"{root}/b/dog/0.png")
    assert flight("train", "model=supervised output=run rounds=2", *photos) == 2
    assert "clients' data" in capsys.readouterr().err


def test_unlabelled_images_train_an_encoder_but_no_classifier(photos, tmp_path, capsys):
    flat = [photos[0], photos[1] + "/b/dog", *photos[3:]]
    assert flight("train", "output=run", *flat) == 0
    assert "no kNN score" in capsys.readouterr().err
    assert rows_of(tmp_path / "run")[-1]["features/effective_rank"] >= 1
    assert flight("train", "model=supervised", *flat) == 2


@pytest.mark.slow
def test_the_small_cifar_preset_learns_on_real_images(real_data, tmp_path):
    with tarfile.open(real_data / "cifar10-jpeg.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    line = (
        "experiment=cifar10_small method=fedsimclr data=folder data.root=cifar10 rounds=4 wandb.mode=disabled"
    )
    assert main(["train", *line.split(), "output=run"]) == 0
    rows = rows_of(tmp_path / "run")
    assert rows[-1]["knn/top1"] > rows[0]["knn/top1"] + 2


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["fedema_cifar10", "fedema_cifar100"])
def test_the_published_fedema_model_takes_a_step_at_full_size(preset, tmp_path):
    line = f"experiment={preset} data=digits data.size=32 data.channels=3 data.limit=20 data.test_limit=10 clients=1"
    line += " partition=iid rounds=2 local.steps=1 evaluate=[] save.every=null wandb.mode=disabled output=run"
    assert main(["train", *line.split()]) == 0
    row = rows_of(tmp_path / "run")[-1]
    assert row["bytes/up"] > 4 * (21_668_928 + 16_791_552)
    assert row["update/blend"] == pytest.approx(0.7)


def test_overwrite_trains_a_run_and_every_cell_of_a_sweep_again(tmp_path, capsys):
    for line, cells in (("output=one", 1), ("-m seed=0,1 output=sweep", 2)):
        for flag in ("", "--overwrite"):
            assert flight("train", f"model=supervised {line} {flag}") == 0
            assert capsys.readouterr().out.count("Finished after") == cells
    before = rows_of(tmp_path / "one")
    assert flight("train", "model=supervised output=one aggregator=krum --overwrite") == 2
    assert rows_of(tmp_path / "one") == before


def test_an_edit_to_a_class_that_a_config_names_is_pointed_out(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "conf/aggregator").mkdir(parents=True)
    (tmp_path / "conf/aggregator/mine.yaml").write_text("name: mine\n_target_: edited_later.Mine\n")
    source = "from flight.aggregators import FedAvg\nclass Mine(FedAvg):\n  def on_round_end(self, round): "
    for rounds, body in enumerate(["pass", "pass", "round.log('more', 1)"], start=1):
        (tmp_path / "edited_later.py").write_text(source + body)
        sys.modules.pop("edited_later", None)
        assert (
            flight("train", f"--config-dir conf model=supervised aggregator=mine output=run rounds={rounds}")
            == 0
        )
        assert ("Mine has changed" in capsys.readouterr().err) == (rounds == 3)


def test_a_file_that_cannot_be_written_is_named_without_a_traceback(tmp_path, capsys):
    assert flight("train", "model=supervised output=run") == 0
    (tmp_path / "run/model.safetensors").unlink()
    (tmp_path / "run/model.safetensors").mkdir()
    assert flight("train", "model=supervised output=run rounds=2") == 1
    err = capsys.readouterr().err
    assert "Error: Cannot write to run/model.safetensors" in err
    assert "Traceback" not in err


def test_the_score_of_a_run_that_was_overwritten_meanwhile_is_not_kept(tmp_path, monkeypatch):
    def slow(*args):
        entry = compute(*args)
        assert flight("train", "output=run seed=1 --overwrite") == 0
        return entry

    compute = scores.compute_entry
    monkeypatch.setattr(scores, "compute_entry", slow)
    assert flight("train", "output=run") == 0
    assert main(["evaluate", "run", "protocol=knn"]) == 2
    assert not (tmp_path / "run" / "evaluations.json").exists()


def test_a_label_flip_to_more_classes_than_the_model_has_is_refused(capsys):
    assert flight("train", "model=supervised byzantine=label_flip byzantine.classes=11") == 2
    assert "Use 10 or fewer" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["train model=supervised", "train model=byol", "inspect model=supervised"])
def test_duplicate_images_are_reported_once(line, tmp_path, capsys):
    for split, shades in (("train", range(8)), ("test", range(7, 10))):
        for label in range(2):
            (folder := tmp_path / "photos" / split / str(label)).mkdir(parents=True)
            for shade in shades:
                Image.new("RGB", (8, 8), (20 * shade, 200 * label, 0)).save(folder / f"{shade}.png")
    assert flight(*line.split(), "data=folder", "data.root=photos", f"data.cache={tmp_path / 'cache'}") == 0
    shown = "".join(capsys.readouterr())
    assert shown.count("flatters") == 1
    assert "test/0/7.png = train/0/7.png" in shown
