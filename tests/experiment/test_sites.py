"""From the settings to each site's images."""

import numpy as np
import pytest
from PIL import Image

import flight
from flight import SetupError
from flight.config.overrides import expand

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
