"""An evaluation knows the images that its run trained on, wherever they now lie."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from flight import SetupError
from flight.analysis import read_runs
from flight.cli import main
from flight.experiment.evaluation import scores
from flight.experiment.evaluation.evaluate import evaluate_run

SMALL = """data=folder data.size=8 model=simclr backbone.widths=[4] clients=2 rounds=1 local.steps=1 knn.k=3
local.batch_size=4 local.loop=lean progress=false accelerator=cpu wandb.mode=disabled""".split()


def add_images(folder, numbers):
    for label, name in enumerate(("cat", "dog")):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in numbers:
            pixels = np.random.default_rng([label, number]).integers(256, size=(10, 14, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{number}.png")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """It trains on 32 of the 40 images in photos/, and holds out the other 8."""
    monkeypatch.chdir(tmp_path)
    add_images(tmp_path / "photos", range(20))
    assert main(["train", *SMALL, "data.root=photos", "output=run", "evaluate=[knn]"]) == 0
    return tmp_path / "run"


@pytest.fixture
def tested(run, monkeypatch):
    """The images of each score, as bytes."""
    found = []

    def note(encoder, labelled, images, *_):
        found.append({image.numpy().tobytes() for image, _ in (images[row] for row in range(len(images)))})
        return {"top1": 50.0}, None

    monkeypatch.setattr(scores, "score", note)
    return found


def elsewhere(run, root, *words):
    return evaluate_run(run, ["protocol=knn", "overwrite=true", "data=folder", f"data.root={root}", *words])


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_runs_own_hold_out_is_kept_without_a_warning(run):
    own = evaluate_run(run, ["protocol=knn"])
    assert (own.skipped, own.entry["details"]["trained_on"]) == (True, 0)
    assert elsewhere(run, "photos").top1 == own.top1


@pytest.mark.parametrize("recorded", [True, False])
def test_another_draw_from_a_renamed_copy_tests_only_on_unseen_images(run, tested, recorded):
    evaluate_run(run, ["protocol=linear"])
    if not recorded:  # as the first release left it
        (run / "seen.json").unlink()
    for path in list(shutil.copytree("photos", run.parent / "copy").glob("*/*.png")):
        Image.open(path).save(path.with_name(f"{99 - int(path.stem)}.bmp"))
        path.unlink()
    for words, count in (
        ([], 8),
        (["data.test_fraction=0.6"], 8),
        (["data.fit=pad", "data.test_fraction=0.6"], 8),
    ):
        with pytest.warns(UserWarning, match=f"tested on {count} that it has not seen"):
            elsewhere(run, "copy", *words)
    assert tested[0] == tested[1] == tested[2]


def test_images_that_were_added_may_be_tested_on(run):
    add_images(run.parent / "photos", range(20, 25))
    with pytest.warns(UserWarning, match="tested on 18 that it has not seen"):
        assert elsewhere(run, "photos", "data.test_fraction=0.5").entry["details"]["trained_on"] == 0


def test_an_old_run_whose_images_changed_is_refused_there_and_doubted_elsewhere(run):
    (run / "seen.json").unlink()
    add_images(run.parent / "photos", range(20, 25))
    with pytest.raises(SetupError, match="did not record which"):
        elsewhere(run, "photos")
    shutil.copytree("photos", "copy")
    with pytest.warns(UserWarning, match="cannot tell"):
        elsewhere(run, "copy")
    assert "may be tested on images" in read_runs(run).notes[0]


def test_a_test_split_is_scored_whole_and_its_seen_images_are_counted_each_time(run):
    add_images(run.parent / "split/train", range(30, 34))
    add_images(run.parent / "split/test", range(20))
    for skipped in (False, True):
        with pytest.warns(UserWarning, match="trained on 32 of the 40 test images"):
            assert evaluate_run(run, ["protocol=knn", "data=folder", "data.root=split"]).skipped == skipped
    assert "tested on 32 images that the run trained on" in read_runs(run).notes[0]


def test_a_labelled_root_of_trained_images_leaves_nothing_to_test_on(run):
    assert main(["train", *SMALL, "data.root=photos", "data.layout=flat", "output=flat"]) == 0
    for words in (["photos"], ["photos/cat", "data.labelled_root=photos"]):
        with pytest.raises(SetupError, match="none is left to test on"):
            elsewhere("flat", *words)


def test_the_warnings_of_training_are_repeated(run):
    (run.parent / "photos/cat/scan.heic").write_bytes(b"x")
    with pytest.warns(UserWarning, match="unsupported types"):
        evaluate_run(run, ["protocol=knn", "overwrite=true"])


def test_an_unchecked_score_of_the_first_release_is_noted_and_computed_again(run):
    elsewhere(run, "photos")
    entries = json.loads((run / "evaluations.json").read_text())
    del entries["knn_folder"]["details"]["trained_on"]
    (run / "evaluations.json").write_text(json.dumps(entries))
    assert "was not checked" in read_runs(run).notes[0]
    assert not evaluate_run(run, ["protocol=knn", "data=folder", "data.root=photos"]).skipped
