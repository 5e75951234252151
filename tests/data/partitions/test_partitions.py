import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

from flight.data import ImageData, ImageSet, labelled_subset, partition
from flight.errors import SetupError


def made_up(labels):
    return ImageData(ImageSet(torch.zeros(len(labels), 1, 1, 1, dtype=torch.uint8), labels))


LABELS = np.random.default_rng(0).permutation(np.arange(5000) % 10)
DATA = made_up(LABELS)


def assert_each_once(*parts):
    assert np.array_equal(np.sort(np.concatenate(parts)), np.arange(len(LABELS)))


def largest_share(clients):
    return (clients.counts.max(axis=1) / clients.sizes).mean()


@pytest.mark.parametrize(
    "settings", [{}, {"name": "classes"}, {"name": "dirichlet"}, {"name": "dirichlet", "sizes": "equal"}]
)
def test_every_image_is_dealt_once_by_seed_and_recorded(settings):
    first, again, other = (partition(DATA, clients=7, seed=seed, **settings) for seed in (0, 0, 1))
    assert_each_once(*first.assignment)
    record = json.loads(json.dumps(first.record()))
    assert record == again.record() != other.record()
    for images, indices, counts in zip(first.train, record["assignment"], record["counts"], strict=True):
        assert images.labels.tolist() == LABELS[indices].tolist()
        assert counts == [int((LABELS[indices] == label).sum()) for label in range(10)]


def test_iid_sizes_differ_by_at_most_one():
    assert partition(DATA, clients=7, seed=0).sizes == [715] * 2 + [714] * 5


def test_clients_take_classes_in_turn_and_share_them_evenly():
    clients = partition(made_up(np.arange(40) % 4), "classes", clients=3, seed=0)
    assert clients.counts.tolist() == [[5, 5, 0, 0], [0, 0, 10, 10], [5, 5, 0, 0]]


def test_unused_classes_are_refused_or_allowed_and_noted():
    with pytest.raises(SetupError, match="allow_unused_classes"):
        partition(DATA, "classes", clients=3, seed=0)
    clients = partition(DATA, "classes", clients=3, seed=0, allow_unused_classes=True)
    assert clients.counts.sum(axis=0).tolist() == [500] * 6 + [0] * 4
    assert "(2000 images) unused: 6, 7, 8, 9" in clients.notes[0]


def test_extreme_skew_is_repaired_and_stays_skewed():
    clients = partition(DATA, "dirichlet", clients=100, seed=0, alpha=0.01)
    assert_each_once(*clients.assignment)
    assert min(clients.sizes) == 10
    assert "repaired" in clients.notes[0]
    assert largest_share(clients) > 0.9


@pytest.mark.parametrize("sizes", [None, "equal"])
def test_smaller_alpha_means_more_skew(sizes):
    shares = [
        largest_share(partition(DATA, "dirichlet", clients=20, seed=0, alpha=alpha, sizes=sizes))
        for alpha in (0.1, 1, 100)
    ]
    assert shares[0] > shares[1] + 0.1 > shares[2] + 0.2


def test_given_sizes_are_met_with_the_skew_of_a_dirichlet_draw():
    clients = partition(
        made_up(np.arange(100_000) % 10), "dirichlet", clients=400, seed=0, alpha=0.5, sizes=[50] * 400
    )
    assert clients.sizes == [50] * 400
    # Two images of a client share their class with probability (α + 1) / (classes · α + 1).
    same = (clients.counts * (clients.counts - 1)).sum() / (400 * 50 * 49)
    assert same == pytest.approx(1.5 / 6, abs=0.015)


def test_holdouts_and_the_part_set_aside_overlap_nothing():
    clients = partition(DATA, "classes", clients=5, seed=3, holdout=0.2, set_aside=0.1)
    assert_each_once(*clients.assignment, *clients.holdout_assignment, clients.set_aside)
    assert clients.set_aside.tolist() == labelled_subset(LABELS, 0.1, 3).tolist()
    assert np.bincount(clients.holdout[0].labels).tolist() == [90, 90]


def test_a_labelled_subset_covers_rare_classes_and_nests():
    labels = np.array([0] * 500 + [1] * 3 + [-1] * 100)
    small, large = (labelled_subset(labels, fraction, 0).tolist() for fraction in (0.01, 0.1))
    assert labels[small].tolist() == [0] * 5 + [1]
    assert set(small) < set(large)
    assert small != labelled_subset(labels, 0.01, 1).tolist()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "dirichlet", "clients": 501}, "min_size=9 or less"),
        ({"name": "dirichlet", "alpha": 0}, "alpha"),
        ({"name": "dirichlet", "sizes": [1, 2]}, "one for each"),
        ({"name": "classes", "per_client": 11}, "1 to 10"),
        ({"name": "classes", "clients": 3000}, "500 images for 600 clients"),
        ({"name": "natural"}, "site"),
        ({"name": "dirichlt"}, "Did you mean dirichlet"),
        ({"clients": 5001}, "use fewer"),
        ({"alpha": 0.5}, "no effect"),
    ],
)
def test_impossible_requests_are_refused(settings, message):
    with pytest.raises(SetupError, match=message):
        partition(DATA, **{"clients": 5, "seed": 0, **settings})


def test_the_config_files_hold_the_defaults_of_the_function():
    files = list((Path(__file__).parents[3] / "conf" / "partition").glob("*.yaml"))
    assert len(files) == 4
    for file in files:
        settings = yaml.safe_load(file.read_text())
        assert settings.pop("name") == file.stem
        assert settings.items() <= inspect.unwrap(partition).__kwdefaults__.items()


def test_a_wrong_number_of_clients_for_sites_is_told_the_right_one():
    data = ImageData(train=ImageSet(torch.zeros(6, 1, 2, 2, dtype=torch.uint8)), sites=list("aabbcc"))
    with pytest.raises(SetupError, match=r"clients=5, but.*3 sites\. Set clients=3, which also overrides"):
        partition(data, "natural", clients=5, seed=0)
