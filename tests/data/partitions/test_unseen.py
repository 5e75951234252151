import json
from collections import Counter

import numpy as np
import pytest
import torch

from flight.data import ImageData, ImageSet, load_images, partition
from flight.data.partitions.unseen import without_unseen
from flight.errors import SetupError

SITES = ("lima", "oslo", "rome")


def made_up(sites=SITES, tested=SITES, each=40):
    """`each` training and 8 test images at each site, of which a quarter have class 1."""
    owners = [site for site in sites for _ in range(each)]
    testers = [site for site in tested for _ in range(8)]
    count = len(owners) + len(testers)
    every = ImageSet(torch.zeros(count, 1, 1, 1, dtype=torch.uint8), (np.arange(count) % 4 == 0).astype(int))
    train, test = every.subset(range(len(owners))), every.subset(range(len(owners), count))
    return ImageData(train, test, train, test, sites=owners, test_sites=testers)


def natural(data, **settings):
    return partition(data, "natural", **{"clients": None, "seed": 0, **settings})


def rows(*sets):
    return sorted(row for images in sets for row in images.rows.tolist())


def test_each_site_has_its_test_images_and_those_of_no_site_stay_apart():
    test = natural(made_up(tested=("rome", None, "lima"))).test
    assert {site: rows(images) for site, images in test.items()} == {
        "rome": list(range(120, 128)),
        None: list(range(128, 136)),
        "lima": list(range(136, 144)),
    }
    assert isinstance(natural(made_up(tested=(None,))).test, ImageSet)


@pytest.mark.parametrize("unseen", ["oslo", ["oslo"], ("oslo", "oslo")])
@pytest.mark.parametrize("name", ["natural", "iid", "classes", "dirichlet"])
def test_a_named_site_is_in_no_set_but_its_own(name, unseen):
    data, clients = made_up(), None if name == "natural" else 2
    dealt = partition(data, name, clients=clients, seed=0, unseen=unseen, holdout=0.1, set_aside=0.1)
    used = rows(*dealt.train, *dealt.holdout, data.train.subset(dealt.set_aside))
    assert used == [*range(40), *range(80, 120)]
    assert (len(dealt.train), list(dealt.test), list(dealt.unseen)) == (2, ["lima", "rome"], ["oslo"])
    assert list(map(rows, dealt.unseen["oslo"])) == [list(range(40, 80)), list(range(128, 136))]
    seen = without_unseen(data, json.loads(json.dumps(dealt.record()))["unseen"])
    assert (rows(seen.knn_bank), rows(seen.knn_queries)) == (used, rows(*dealt.test.values()))


def test_a_count_of_sites_is_drawn_by_the_seed():
    drawn = [natural(made_up(), unseen=1, seed=seed) for seed in range(12)]
    assert {site for dealt in drawn for site in dealt.unseen} == set(SITES)
    assert all(sorted([*dealt.names, *dealt.unseen]) == list(SITES) for dealt in drawn)
    assert drawn[3].record() == natural(made_up(), unseen=1, seed=3).record()
    assert natural(made_up(), unseen=0).record() == natural(made_up()).record()


@pytest.mark.parametrize("name", ["iid", "classes", "dirichlet"])
def test_a_count_withholds_the_last_clients_and_leaves_the_others_as_they_were(name):
    data = made_up()
    whole, dealt = (partition(data, name, clients=4, seed=0, unseen=count) for count in (None, 2))
    assert (dealt.names, list(dealt.unseen)) == (["0", "1"], ["2", "3"])
    scored = [test for _, test in dealt.unseen.values()]
    assert list(map(rows, [*dealt.train, *scored])) == list(map(rows, whole.train))
    assert rows(*dealt.test.values()) == rows(data.test)


def test_clients_without_sites_are_named_by_number():
    dealt = partition(ImageData(made_up().train), clients=3, seed=0, unseen=[1])
    assert (dealt.names, list(dealt.unseen)) == (["0", "2"], ["1"])


def test_without_test_images_a_site_is_scored_on_all_or_under_a_personal_rule_on_its_holdout():
    data = made_up(tested=(None,))
    adaptation, test = natural(data, unseen="oslo", holdout=0.25).unseen["oslo"]
    assert (len(adaptation), rows(test)) == (0, list(range(40, 80)))
    adaptation, test = natural(data, unseen="oslo", holdout=0.25, personal=True).unseen["oslo"]
    assert (len(test), rows(adaptation, test)) == (10, list(range(40, 80)))
    with pytest.raises(SetupError, match=r"oslo.*partition\.holdout"):
        natural(data, unseen="oslo", personal=True)


def test_a_drawn_test_split_takes_nothing_from_an_unseen_site(tree):
    root = tree(*(f"{site}/{label}/{n}.png" for site in SITES for label in "ab" for n in range(5)))
    dealt = natural(load_images("folder", root=root), unseen="oslo")
    assert rows(dealt.unseen["oslo"][1]) == list(range(10, 20))
    assert rows(*dealt.train, *dealt.test.values()) == [*range(10), *range(20, 30)]


def test_an_unseen_site_leaves_the_labelled_set_too(tree):
    root = tree(*(f"{site}/{n}.png" for site in SITES for n in range(2)))
    files = (
        f"{site}/{split}/{label}/0.png" for site in SITES for split in ("train", "test") for label in "ab"
    )
    labelled = {"labelled_root": tree(*files, under="labelled"), "labelled_layout": "site/split/class"}
    data = load_images("folder", root=root, layout="site", **labelled)
    seen = without_unseen(data, natural(data, unseen="oslo").withheld)
    assert (rows(seen.knn_bank), rows(seen.knn_queries)) == ([0, 1, 4, 5], [6, 7, 10, 11])


def test_a_site_with_only_test_images_can_be_the_unseen_one():
    dealt = natural(made_up(tested=("kyiv",)), unseen="kyiv")
    assert (dealt.names, dealt.test, len(dealt.unseen["kyiv"][1])) == (list(SITES), None, 8)
    assert "no test/... score" in dealt.notes[-1]


def test_a_count_that_is_also_a_name_is_reported():
    data = made_up(sites="123", tested="123")
    assert "[2] would name the site" in natural(data, unseen=2).notes[0]
    assert natural(data, unseen=[2]).names == ["1", "3"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"unseen": "olso"}, "lima, oslo, rome. Did you mean oslo"),
        ({"unseen": 3}, "all 3 sites"),
        ({"unseen": list(SITES)}, "all 3 sites"),
        ({"unseen": -1}, "0 or more"),
        ({"unseen": 0.5}, "unseen=0.5"),
        ({"unseen": True}, "unseen=True"),
        ({"labelled": 0}, "labelled=0"),
        ({"labelled": 10}, "labelled=10"),
        ({"labelled": float("nan")}, "labelled=nan"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(SetupError, match=message):
        natural(made_up(), **settings)


def test_labelled_keeps_a_seeded_share_of_each_class_on_each_client():
    data = made_up(each=200)
    whole, half, tenth = (natural(data, labelled=share, holdout=0.2) for share in (None, 0.5, 0.1))
    assert tenth.counts.tolist() == [[12, 4]] * 3
    assert set(rows(*tenth.train)) < set(rows(*half.train)) < set(rows(*whole.train))
    assert rows(*tenth.holdout) == rows(*whole.holdout)
    assert rows(*tenth.train) != rows(*natural(data, labelled=0.1, holdout=0.2, seed=1).train)
    assert natural(data, labelled=0.001).counts.tolist() == [[1, 1]] * 3


def test_a_site_keeps_the_same_labels_whichever_site_is_unseen():
    every, dealt = (natural(made_up(), labelled=0.1, unseen=unseen) for unseen in (None, "lima"))
    assert list(map(rows, [dealt.unseen["lima"][0], *dealt.train])) == list(map(rows, every.train))


def test_labelled_passes_over_images_without_a_label():
    data = made_up()
    data.train.labels = np.where(np.arange(120) % 40 < 20, data.train.labels, -1)
    dealt = natural(data, labelled=1, holdout=0.2)
    assert Counter(torch.cat([images.labels for images in dealt.train + dealt.holdout]).tolist()) == {
        0: 45,
        1: 15,
    }
    data.train.labels = np.where(np.arange(120) < 40, -1, data.train.labels)
    with pytest.raises(SetupError, match="have none: lima"):
        natural(data, labelled=1)
