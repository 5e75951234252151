import numpy as np
import pytest

from flight.data import labelled_subset, load_images, partition
from flight.data.sources.splits import with_unseen_holdout
from flight.errors import SetupError

# 60 patients with one to four images. A tenth have the rare class, in one image each.
PATIENTS = [patient for patient in range(60) for _ in range(1 + patient % 4)]
LABELS = [
    "rare" if patient % 10 == 0 and PATIENTS.index(patient) == n else "ab"[patient % 2]
    for n, patient in enumerate(PATIENTS)
]


@pytest.fixture
def load(tree):
    root = tree(*(f"{n:03}.png" for n in range(len(PATIENTS))))

    def read(patients=PATIENTS, sites=None, splits=None, **settings):
        sites = sites or [f"site{patient % 3}" for patient in PATIENTS]
        rows = zip(LABELS, patients, sites, splits or ["train"] * len(LABELS), strict=True)
        lines = (",".join([f"{n:03}.png", *map(str, row)]) for n, row in enumerate(rows))
        (root / "t.csv").write_text("\n".join(["path,label,patient,site,split", *lines]))
        return load_images("manifest", root=root / "t.csv", **{"group_column": "patient", **settings})

    return read


def assert_apart(*sets):
    patients = [{PATIENTS[row] for row in images.rows.tolist()} for images in sets]
    assert all(patients)
    assert sum(map(len, patients)) == len(set().union(*patients))


@pytest.mark.parametrize("name", ["natural", "iid", "classes", "dirichlet"])
def test_no_patient_is_on_two_sides_of_any_draw(load, name):
    for seed in range(3):
        data = load(seed=seed)
        clients = None if name == "natural" else 3
        dealt = partition(data, name, clients=clients, seed=seed, holdout=0.2, set_aside=0.1, unseen=1)
        others = [
            data.train.subset(dealt.set_aside),
            *dealt.test.values(),
            *(test for _, test in dealt.unseen.values()),
        ]
        assert_apart(*dealt.train, *dealt.holdout, *others)
        assert sum(map(len, [*dealt.train, *dealt.holdout, *others])) == len(PATIENTS)
        assert (len(set(data.test_groups)), set(data.test.labels.tolist())) == (12, {0, 1, 2})
        assert np.array_equal(np.unique(data.train.labels), [0, 1, 2])


def test_without_the_setting_patients_are_split_and_a_warning_names_it(load):
    data = load(group_column=None)
    with pytest.raises(AssertionError):
        assert_apart(data.train, data.test)
    assert "data.group_column=patient" in "".join(data.report)
    assert data.fingerprint != load().fingerprint


def test_an_image_without_a_group_is_drawn_alone(load):
    alone, plain = load(patients=["x"] + [""] * (len(PATIENTS) - 1)), load(group_column=None)
    assert alone.test.rows.tolist() == plain.test.rows.tolist()
    with pytest.raises(SetupError, match="is blank"):
        load(patients=[""] * len(PATIENTS))


def test_a_patient_on_both_sides_of_a_given_split_is_reported(load):
    data = load(splits=["test"] * 4 + ["train"] * (len(PATIENTS) - 4))
    assert data.record["groups_in_train_and_test"] == ["2"]
    assert any(line.startswith("Warning: 1 groups have both") for line in data.report)


def test_a_patient_of_two_sites_is_never_held_out_and_is_reported_if_one_is_unseen(load):
    sites = [
        "site0" if n % 2 and patient < 30 else f"site{patient % 3}" for n, patient in enumerate(PATIENTS)
    ]
    data = load(sites=sites)
    dealt = partition(data, "natural", clients=None, seed=0, holdout=0.5)
    assert_apart(data.train.subset(np.concatenate(dealt.assignment)), *dealt.holdout)
    notes = partition(data, "natural", clients=None, seed=0, unseen="site0").notes
    assert "both at unseen sites and in training" in notes[-1]


def test_too_few_groups_are_refused_as_groups(load):
    data = load(patients=[patient % 5 for patient in PATIENTS], test_fraction=0)
    for settings in ({"clients": 6}, {"clients": 5, "holdout": 0.1}, {"clients": 2, "name": "dirichlet"}):
        with pytest.raises(SetupError, match="groups"):
            partition(data, seed=0, **settings)


def test_a_labelled_subset_takes_whole_groups():
    chosen = labelled_subset([0] * 20, 0.2, 0, groups=[n // 2 for n in range(20)]).tolist()
    assert (len(chosen), len({n // 2 for n in chosen})) == (4, 2)


def test_a_holdout_that_is_drawn_again_avoids_the_patients_that_were_seen(load):
    data = load()
    seen = np.concatenate([data.knn_bank.rows, data.knn_queries.rows]) % 5 == 0
    again = with_unseen_holdout(data, seen, 0)
    assert_apart(again.knn_bank, again.knn_queries)
    assert not {PATIENTS[row] for row in again.knn_queries.rows} & set(PATIENTS[::5])
