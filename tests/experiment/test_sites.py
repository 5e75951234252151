"""From the settings to each site's images."""

import re

import numpy as np
import pytest
from PIL import Image

import flight
from flight import SetupError
from flight.config.overrides import expand
from flight.experiment.evaluation.evaluate import evaluate_run
from tests.tiny import rows_of

SHADES = {"lima": 0, "oslo": 200, "rome": 50}


@pytest.fixture
def build(tmp_path):
    """Each site has 8 training and 2 test images of each class, and a brightness of its own."""
    generator = np.random.default_rng(0)
    for site, shade in SHADES.items():
        for label in ("cat", "dog"):
            for number in range(10):
                path = (
                    tmp_path / "sites" / site / ("train" if number < 8 else "test") / label / f"{number}.png"
                )
                path.parent.mkdir(parents=True, exist_ok=True)
                Image.fromarray(shade + generator.integers(50, size=(8, 8, 3), dtype=np.uint8)).save(path)
    common = f"""data=folder data.root={tmp_path / "sites"} partition=natural backbone.widths=[4] rounds=1
    local.steps=1 local.batch_size=4 accelerator=cpu wandb.mode=disabled progress=false""".split()
    return lambda *words: flight.build([*common, f"output={tmp_path / 'run'}", *words])


def brightest(*sets):
    return max(round(255 * float(image.max())) for images in sets for image, _ in images)


def test_a_classifier_sees_nothing_of_an_unseen_site(build):
    clients = build(
        "model=supervised", "partition.unseen=[oslo]", "labelled=0.25", "knn.enabled=true"
    ).clients
    assert (clients.names, list(clients.site_test)) == (["lima", "rome"], ["lima", "rome"])
    assert list(map(len, [*clients.train, clients.test, *clients.unseen["oslo"]])) == [4, 4, 8, 4, 4]
    assert brightest(*clients.train, clients.test, *clients.site_test.values(), *clients.knn) < 100


def test_an_encoder_sees_nothing_of_it_not_even_its_statistics(build):
    clients = build("model=simclr", "partition.unseen=oslo", "backbone.standardize=true").clients
    assert brightest(*clients.train, *clients.knn) < 100
    assert max(clients.model.backbone.architecture["mean"]) < 60 / 255


def test_the_spellings_of_one_choice_are_one_experiment(build):
    def unseen(text):
        return build(f"partition.unseen={text}").settings["partition"]["unseen"]

    assert list(map(unseen, ["oslo", "[rome,oslo]", "[7,007]", "2", "0", "[]"])) == [
        *(["oslo"], ["oslo", "rome"], ["007", "7"]),
        *(2, None, None),
    ]
    assert expand(["partition.unseen=[oslo],[rome]"]) == [
        {"partition.unseen": [site]} for site in ("oslo", "rome")
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model=simclr labelled=0.1", "labelled has no effect"),
        ("model=supervised labelled=0", "labelled=0"),
        ("model=multitask partition.unseen=1", "head of its own"),
        ("model=supervised partition.unseen=0.5", "partition.unseen=0.5"),
    ],
)
def test_what_cannot_be_done_is_refused(build, words, message):
    with pytest.raises(SetupError, match=message):
        _ = build(*words.split()).clients


def scored(experiment):
    experiment.fit()
    return rows_of(experiment.folder)[-1]


def test_sites_are_scored_by_name_and_an_evaluation_leaves_the_unseen_one_out(build):
    row = scored(experiment := build("model=supervised", "partition.unseen=oslo"))
    sites = {key.split("/")[1]: value for key, value in row.items() if re.fullmatch("site/.*/test/top1", key)}
    assert sorted(sites) == ["lima", "rome"]
    assert row["test/top1"] == pytest.approx(sum(sites.values()) / 2)
    assert row["unseen/top1"] == row["unseen/site/oslo/top1"]
    for words, sizes in (([], (32, 8)), (["data.test_limit=6", "name=less"], (32, 4))):
        details = evaluate_run(experiment.folder, ["protocol=knn", "k=3", *words]).entry["details"]
        assert (details["labelled"], details["tested"]) == sizes


def test_an_encoder_is_scored_on_an_unseen_site_by_knn(build):
    assert 0 <= scored(build("model=simclr", "partition.unseen=oslo", "knn.k=3"))["unseen/top1"] <= 100


def test_under_a_personal_rule_an_unseen_client_adapts_on_other_images_than_score_it(build):
    words = ["model=supervised", "partition=iid", "clients=3", "partition.unseen=1", "partition.holdout=0.25"]
    words.append("data.layout=site/split/class")
    assert list(map(len, build(*words).clients.unseen["2"])) == [0, 16]
    assert list(map(len, build(*words, "personal=fedper").clients.unseen["2"])) == [12, 4]
