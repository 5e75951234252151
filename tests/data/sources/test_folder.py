import json
import os
import shutil
import tarfile
import unicodedata

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import ImageFolder

from flight.data import load_images, partition
from flight.data.sources import scan
from flight.errors import SetupError


def filled(*folders, count=5):
    return [f"{folder}/{number}.png" for folder in folders for number in range(count)]


def load(root, **settings):
    return load_images("folder", root=root, **settings)


def told(data):
    return "\n".join(data.report)


def assert_same_as_torchvision(images, root, pixels):
    theirs = ImageFolder(root)
    assert images.labels.tolist() == theirs.targets
    assert np.array_equal(pixels(images), np.stack([np.asarray(image) for image, _ in theirs]))


def test_splits_and_nested_classes_read_as_torchvision_reads_them(tree, pixels):
    root = tree(*filled("Train/cat", "Train/cat/more", "Train/dog", "TEST/cat", "TEST/dog"))
    data = load(root)
    assert data.classes == ["cat", "dog"]
    assert "split/class (detected), 25 images: 15 train, 10 test" in told(data)
    assert_same_as_torchvision(data.train, root / "Train", pixels)
    assert_same_as_torchvision(data.test, root / "TEST", pixels)


def test_real_jpegs_read_as_torchvision_reads_them(real_data, tmp_path, pixels):
    with tarfile.open(real_data / "cifar10-jpeg.tar.xz", "r|xz") as archive:
        photos = (member for member in archive if member.isfile() and member.name.endswith(".jpg"))
        for number, member in zip(range(100), photos, strict=False):
            (tmp_path / str(number % 2)).mkdir(exist_ok=True)
            (tmp_path / str(number % 2) / f"{number}.jpg").write_bytes(archive.extractfile(member).read())
    assert_same_as_torchvision(load(tmp_path, test_fraction=0).train, tmp_path, pixels)


def test_sites_become_clients_and_never_classes(tree):
    data = load(tree(*filled("oslo/cat", "oslo/dog", "rome/dog")), test_fraction=0)
    clients = partition(data, "natural", clients=None, seed=0)
    assert (clients.names, clients.classes) == (["oslo", "rome"], ["cat", "dog"])
    assert clients.counts.tolist() == [[5, 5], [0, 5]]
    with pytest.raises(SetupError, match="clients=2"):
        partition(data, "natural", clients=3, seed=0)


@pytest.mark.parametrize(
    ("folders", "as_sites", "as_classes"),
    [
        ("cat/indoor cat/outdoor dog/indoor", "site/class", "class"),
        ("train/cat/indoor train/cat/outdoor train/dog/indoor test/cat", "split/site/class", "split/class"),
        ("cat/train/in cat/train/out dog/train/in cat/test/in", "site/split/class", "class/split"),
    ],
)
def test_folders_that_may_be_sites_or_classes_need_a_setting(tree, folders, as_sites, as_classes):
    root = tree(*filled(*folders.split()))
    offers = f"ambiguous: cat, dog.*layout={as_sites} if they are sites.*layout={as_classes} if"
    with pytest.raises(SetupError, match=offers):
        partition(load(root), "iid", clients=2, seed=0)
    with pytest.raises(SetupError, match=f"labelled_layout={as_classes} "):
        load(tree("0.png", under="flat"), labelled_root=root)
    assert partition(load(root), "natural", clients=None, seed=0).names == ["cat", "dog"]
    assert partition(load(root, layout=as_classes), clients=2, seed=0).classes == ["cat", "dog"]
    assert partition(load(root, layout=as_sites), clients=2, seed=0).classes != ["cat", "dog"]


@pytest.mark.parametrize(
    "folders",
    [
        "hospital_north/cat hospital_north/dog siteB/cat",
        "train/oslo/cat train/oslo/dog train/rome/cat test/cat",
    ],
)
def test_the_names_of_sites_or_a_common_test_split_settle_the_layout(tree, folders):
    assert partition(load(tree(*filled(*folders.split()))), clients=2, seed=0).classes == ["cat", "dog"]


@pytest.mark.parametrize(
    ("folders", "layout"),
    [("train2017 val2017", "class"), ("seg_train/cat seg_train/dog SegTest/cat", "site/class")],
)
def test_folders_that_resemble_splits_are_not_taken_for_classes_or_sites(tree, folders, layout):
    root = tree(*filled(*folders.split()))
    with pytest.raises(SetupError, match=f"look like splits.*data.layout={layout} "):
        load(root)
    assert load(root, layout=layout).record["layout"] == layout


def test_a_class_may_have_a_split_in_its_name_but_no_split_becomes_a_site(tree):
    assert len(load(tree(*filled("bullet_train", "test_tube", "cat"))).classes) == 3
    with pytest.raises(SetupError, match="would make sites of test, train"):
        load(tree(*filled("train/cat", "test/cat"), under="splits"), layout="site/class")


def test_sites_may_share_one_test_split(tree):
    data = load(tree(*filled("train/oslo/cat", "train/oslo/dog", "train/rome/dog", "test/dog")))
    assert data.test.labels.tolist() == [1] * 5
    assert data.sites == ["oslo"] * 10 + ["rome"] * 5


def test_a_declared_layout_decides_and_what_it_leaves_out_is_reported(tree):
    root = tree(*filled("train/cat", "train/dog", "extra/cat"))
    with pytest.raises(SetupError, match="ambiguous"):
        load(root)
    data = load(root, layout="split/class", test_fraction=0)
    assert len(data.train) == 10
    assert data.record["outside_layout"] == filled("extra/cat")
    assert len(load(root, layout="flat").train) == 15
    with pytest.raises(SetupError, match="would make classes of test, train"):
        load(tree("train/0.png", "test/0.png", under="splits"), layout="class")
    with pytest.raises(SetupError, match="No image"):
        load(root, layout="split/site/class")


def test_empty_missing_and_wrong_roots_are_refused(tree):
    root = tree()
    for place, cause in ((root, "no image"), (root / "gone", "not exist"), (None, "needs data.root")):
        with pytest.raises(SetupError, match=cause):
            load(place)
    with pytest.raises(SetupError, match="is a file"):
        load(tree("test/cat/0.png") / "test/cat/0.png")
    with pytest.raises(SetupError, match="no training split"):
        load(root)


def test_a_flat_folder_trains_without_labels(tree):
    data = load(tree(*filled(".", count=6)))
    assert (data.test, data.knn_bank, data.classes) == (None, None, [])
    assert partition(data, "iid", clients=2, seed=0).sizes == [3, 3]
    for name in ("classes", "dirichlet"):
        with pytest.raises(SetupError, match=r"have none\. Use partition=iid"):
            partition(data, name, clients=2, seed=0)


def test_unlabelled_training_is_scored_on_a_labelled_set(tree):
    root = tree(*filled("."))
    labelled = tree(*filled("train/cat", "train/dog", "test/dog"), under="labelled")
    Image.new("RGB", (30, 20)).save(labelled / "train/cat/0.png")
    shutil.copy(labelled / "test/dog/1.png", root / "leak.png")
    data = load(root, labelled_root=labelled)
    assert (len(data.train), len(data.knn_bank), len(data.knn_queries)) == (6, 10, 5)
    assert data.knn_bank.shape == data.train.shape == (3, 8, 8)
    assert data.record["duplicates"] == [{"train": "leak.png", "test": "test/dog/1.png"}]
    assert partition(data, clients=2, seed=0).classes == []
    with pytest.raises(SetupError, match="labels of its own"):
        load(labelled, labelled_root=labelled)
    with pytest.raises(SetupError, match="gives no labelled"):
        load(root, labelled_root=root)


def test_the_holdout_is_seeded_stratified_and_apart_from_training(tree):
    root = tree(*filled("cat", count=20), *filled("dog"))
    first, again, other = (load(root, seed=seed) for seed in (0, 0, 1))
    assert np.bincount(first.test.labels).tolist() == [4, 1]
    assert sorted(first.train.rows.tolist() + first.test.rows.tolist()) == list(range(25))
    assert (
        first.record["holdout"]["files"]
        == again.record["holdout"]["files"]
        != other.record["holdout"]["files"]
    )


def test_one_mapping_serves_all_splits_and_oddities_are_reported(tree):
    root = tree(*filled("train/cat", "train/dog", "test/bee", "test/dog"))
    with Image.open(root / "train/dog/3.png") as image:
        image.save(root / "test/dog/copy.bmp")
    data = load(root)
    assert data.classes == ["bee", "cat", "dog"]
    assert (set(data.train.labels.tolist()), set(data.test.labels.tolist())) == ({1, 2}, {0, 2})
    assert "only in test, which always count as wrong: bee" in told(data)
    assert "test/dog/copy.bmp = train/dog/3.png" in told(data)
    assert json.loads(json.dumps(data.record))["classes_only_in_train"] == ["cat"]


def test_val_is_never_trained_on_and_is_scored_on_request_or_for_want_of_test(tree):
    root = tree(*filled("train/cat", "train/dog", "valid/cat", "test/dog"))
    assert (len(load(root).train), load(root).test.labels.tolist()) == (10, [1] * 5)
    assert load(root, test_split="val").test.labels.tolist() == [0] * 5
    shutil.rmtree(root / "test")
    assert load(root).test.labels.tolist() == [0] * 5
    with pytest.raises(SetupError, match="test_split=test"):
        load(root, test_split="test")


def test_any_extension_case_loads_and_unsupported_types_are_counted(tree):
    root = tree("really a png.jpg", "é à.PNG", "a.HEIC", "b.heic", under="my photos, été")
    for name in ("c.JPG", "d.Jpeg", "e.TIFF", "f.webp", "g.gif", "h.bmp"):
        Image.new("RGB", (8, 8), "red").save(root / name)
    data = load(root)
    assert len(data.train) == 8
    assert "2 .heic" in told(data)


def test_order_and_names_do_not_depend_on_the_file_system(tree, monkeypatch):
    root = tree("été/é.png", "été/f.png", "zoo/B.png", "zoo/a.png")
    before = load(root, test_fraction=0)
    for name in ("été/é.png", "été"):
        (root / name).rename((root / name).with_name(unicodedata.normalize("NFD", (root / name).name)))
    monkeypatch.setattr(scan, "sorted", lambda items, key: sorted(items, key=key)[::-1], raising=False)
    after = load(root, test_fraction=0)
    assert (after.fingerprint, after.classes) == (before.fingerprint, ["zoo", "été"])


def test_stray_files_change_nothing(tree):
    root = tree(*filled("cat", "dog"))
    clean = load(root)
    tree(".DS_Store", "cat/Thumbs.db", "cat/._0.png", "__MACOSX/cat/0.png", ".ipynb_checkpoints/0.png")
    data = load(tree("notes.txt", "docs/readme.md"))
    assert (data.fingerprint, data.train.fingerprint()) == (clean.fingerprint, clean.train.fingerprint())
    assert data.record["ignored"] == 7


def test_all_unreadable_files_are_listed_and_skipping_is_recorded(tree):
    root = tree(*filled("cat", "dog"))
    clean = load(root)
    Image.effect_noise((64, 64), 60).save(root / "cat/cut.jpg")
    os.truncate(root / "cat/cut.jpg", (root / "cat/cut.jpg").stat().st_size // 2)
    (root / "dog/empty.png").touch()
    (root / "dog/page.jpg").write_text("<html>")
    (root / "dog/link.png").symlink_to("gone.png")
    os.mkfifo(root / "dog/pipe.png")
    bad = ["cat/cut.jpg", "dog/empty.png", "dog/link.png", "dog/page.jpg", "dog/pipe.png"]
    with pytest.raises(SetupError, match="(?s)" + ".*".join([*bad, "skip_unreadable"])):
        load(root)
    data = load(root, skip_unreadable=True)
    assert [skipped["file"] for skipped in data.record["skipped"]] == bad
    assert data.train.fingerprint() == clean.train.fingerprint()
    with pytest.raises(SetupError, match="5 of 15"):
        load(root)


def test_a_very_long_list_of_unreadable_files_goes_to_a_file(tree, tmp_path):
    root = tree()
    for number in range(250):
        (root / f"{number}.png").touch()
    with pytest.raises(SetupError, match="230 more"):
        load(root, cache=tmp_path / "cache", skip_unreadable=True)
    assert len(next((tmp_path / "cache").rglob("*.txt")).read_text().splitlines()) == 250


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        (".", "loop"),
        ("..", "loop"),
        ("../..", "loop"),
        ("link", "symbolic links"),
        ("../dog", "twice"),
        ("x", "nowhere"),
    ],
)
def test_bad_links_are_refused(tree, target, cause):
    root = tree("cat/0.png", "dog/0.png")
    (root / "cat/link").symlink_to(target)
    with pytest.raises(SetupError, match=cause):
        load(root)


def test_a_linked_folder_is_followed(tree):
    root = tree("cat/0.png")
    (root / "dog").symlink_to(tree("0.png", under="elsewhere"))
    assert load(root).train.labels.tolist() == [0, 1]


def test_folder_depth_is_limited(tree):
    assert len(load(tree("d/" * 32 + "0.png")).train) == 1
    with pytest.raises(SetupError, match="more than 32 folders"):
        load(tree("d/" * 33 + "0.png"))


def test_names_stay_text(tree):
    names = ["$x$", "${a}", "007", "[red]", "a\x1b[31m"]
    data = load(tree(*filled(*names, count=1)))
    assert data.classes == names
    assert r"$x$ (1), ${a} (1), 007 (1), [red] (1), a\x1b[31m (1)" in told(data)
