"""Trees of folders in the shapes in which well-known data sets come."""

import re

import pytest

from flight.data import load_images, partition
from flight.errors import SetupError


@pytest.fixture
def load(tree):
    """Two images in each folder, where * stands for cat and for dog."""

    def read(folders, **settings):
        names = {folder.replace("*", label) for folder in folders.split() for label in ("cat", "dog")}
        root = tree(*(f"{name}/{n}.png" for name in names for n in range(2)))
        data = load_images("folder", root=root, test_fraction=0, **settings)
        partition(data, clients=1, seed=0)
        return data.classes, data.train.labels.tolist(), data.test and data.test.labels.tolist()

    return read


UNTESTED = (["cat", "dog"], [0, 0, 1, 1], None)
TESTED = (["cat", "dog"], [0, 0, 1, 1], [0, 0, 1, 1])


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("tiny/train/*/images tiny/val/images tiny/test/images", UNTESTED),
        ("train/* valid/* test/unknown", TESTED),
        ("train/* val/* test/mixed", TESTED),
        ("train/* test/test", UNTESTED),
        ("train/train/* test/*", TESTED),
        ("train/* test/images/*", TESTED),
        ("seg_train/seg_train/* seg_test/seg_test/* seg_pred/seg_pred", TESTED),
        ("training_set/training_set/* test_set/test_set/* single_prediction", TESTED),
        ("Training/* Test/* test-multiple_fruits", TESTED),
        ("train/* unlabeled", UNTESTED),
        ("*/images */masks", UNTESTED),
        ("site1/train/cat site2/train/dog site1/test/* site2/test/images", TESTED),
    ],
)
def test_a_tree_loads_as_published(load, folders, expected):
    assert load(folders) == expected


@pytest.mark.parametrize(
    ("folders", "expected"),
    [("seg_train/* seg_test/*", TESTED), ("train/images/* test/images/* extra/images/*", TESTED)],
)
def test_a_refusal_names_a_file_and_a_layout_that_reads_the_tree(load, folders, expected):
    with pytest.raises(SetupError, match=r"One image is \S+/0.png") as refusal:
        load(folders)
    assert load(folders, layout=re.search(r"data\.layout=(\S+)", str(refusal.value))[1]) == expected


def test_a_layout_may_name_a_folder(load):
    assert load("*/photos */drawings", layout="class/photos") == UNTESTED
    with pytest.raises(SetupError, match="use auto, flat"):
        load("*/photos", layout="class/fotos")


@pytest.mark.parametrize("tested", ["test/Cats", "test/a test/b"])
def test_test_folders_that_are_no_classes_are_refused_and_can_be_passed_over(load, tested):
    with pytest.raises(SetupError, match=r"none in common.*1\.png.*data\.test_split=none"):
        load(f"train/* {tested}")
    assert load(f"train/* {tested}", test_split="none") == UNTESTED


def test_a_class_that_only_one_sites_test_split_has_stays_a_class(load):
    assert load("site1/train/* site2/train/* site1/test/* site2/test/bee")[0] == ["bee", "cat", "dog"]


def test_a_lone_folder_is_a_class_if_another_split_has_it_among_its_classes(load):
    assert load("train/* val/cat val/bee test/bee", test_split="val")[0] == ["bee", "cat", "dog"]
    with pytest.raises(SetupError, match="none in common"):
        load("train/* val/cat val/bee test/bee")


def test_tiny_imagenets_val_images_get_their_labels_from_its_file(tree):
    root = tree(
        "train/cat/images/0.png", "train/dog/images/0.png", *(f"val/images/v{n}.png" for n in range(4))
    )
    lines = ["v2.png\tcat\t0\t0\t9\t9", "v0.png\tdog\t0\t0\t9\t9", "v1.png\tdog", "v3.png\tfox"]
    (root / "val/val_annotations.txt").write_text("\n".join(lines))
    data = load_images("folder", root=root)
    assert (data.classes, data.test.labels.tolist()) == (["cat", "dog"], [1, 1, 0])
    assert "gives 1 val images no training class" in "".join(data.report)


def test_read_literally_a_folder_is_what_its_level_says(tree, load):
    folders = "site1/train/* site2/train/* site1/test/* site2/test/images"
    assert load(folders)[0] == ["cat", "dog"]
    assert load(folders, literal=True)[0] == ["cat", "dog", "images"]
    root = tree(*(f"site{n}/{kind}/0.png" for n in (1, 2) for kind in ("images", "masks")), under="masked")
    assert load_images("folder", root=root, literal=True, test_fraction=0).classes == ["images", "masks"]


def test_read_literally_a_cell_is_one_class(tree):
    root = tree("0.png", "1.png", "2.png")
    (root / "table.csv").write_text("path,label\n0.png,a\n1.png,b\n2.png,a|b\n")
    with pytest.raises(SetupError, match=r"data\.literal=true"):
        load_images("manifest", root=root / "table.csv")
    data = load_images("manifest", root=root / "table.csv", literal=True, test_fraction=0)
    assert data.classes == ["a", "a|b", "b"]
