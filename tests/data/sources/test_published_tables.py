"""Label tables in the shapes in which well-known data sets come."""

import re
import shlex
import shutil

import numpy as np
import pytest
from PIL import Image

from flight.data import load_images
from flight.errors import SetupError

COUNT = 8
CLASSES = ["mel", "nv"]


@pytest.fixture
def published(tree):
    """A table with a row for each of eight images. {n} is its number, {c} its class, and {a} and {b} its one-hot."""

    def write(header, row, *stored, table="table.csv"):
        values = [
            {"n": n, "c": CLASSES[n % 2], "a": 1 - n % 2, "b": n % 2, "half": n // 4} for n in range(COUNT)
        ]
        root = tree(*(file.format(**each) for file in stored for each in values), under="set")
        (root / table).parent.mkdir(exist_ok=True)
        (root / table).write_text("\n".join([header, *(row.format(**each) for each in values)]))
        return root / table, [root / stored[0].format(**each) for each in values]

    return write


@pytest.fixture
def assert_reads(pixels):
    def check(table, files, classes=CLASSES, **settings):
        data = load_images("manifest", root=table, test_fraction=0, **settings)
        found = {
            image.tobytes(): data.classes[at]
            for image, at in zip(pixels(data.train), data.train.labels, strict=True)
        }
        assert found == {
            np.asarray(Image.open(file)).tobytes(): classes[n % 2] for n, file in enumerate(files)
        }
        return data

    return check


def offers(table, **settings):
    """The refusal, and the settings that it offers with values."""
    with pytest.raises(SetupError) as refusal:
        load_images("manifest", root=table, **settings)
    found = re.findall(r"data\.(images|extension)=('[^']*'|\S*[^\s.])", str(refusal.value))
    return str(refusal.value), [(key, shlex.split(value)[0]) for key, value in found]


SHAPES = {
    "HAM10000": (
        "lesion_id,image_id,dx,dx_type,age",
        "HAM_{half},ISIC_{n},{c},histo,50.0",
        "part_{half}/ISIC_{n}.jpg",
        "masks/ISIC_{n}_segmentation.png",
    ),
    "ISIC 2019": ("image,mel,nv,unk", "ISIC_{n},{a}.0,{b}.0,0.0", "Input/Input/ISIC_{n}.jpg"),
    "ISIC 2020": (
        "image_name,patient_id,diagnosis,target",
        "I_{n},P{half},unknown,{c}",
        "jpeg/train/I_{n}.jpg",
        "train/I_{n}.dcm",
    ),
    "CheXpert's paths": (
        "Path,Sex,label",
        "set/train/patient{n}/view1.jpg,F,{c}",
        "train/patient{n}/view1.jpg",
    ),
    "a renamed folder": (
        "Path,label",
        "CheXpert-v1.0/train/p{n}/view1.jpg,{c}",
        "train/p{n}/view1.jpg",
        "valid/p{n}/view1.jpg",
    ),
    "another machine's paths": ("path,label", "C:\\Users\\me\\scans\\{n}.png,{c}", "scans/{n}.png"),
    "dog breeds": ("id,breed", "0a{n},{c}", "train/0a{n}.JPG", "test/ff{n}.jpg"),
    "retinopathy": ("image,level", "{n}_left,{c}", "train/{n}_left.jpeg"),
    "cassava": ("image_id,label", "{n}.jpg,{c}", "train_images/{n}.jpg"),
    "drivers": ("subject,classname,img", "p{half},{c},img_{n}.jpg", "imgs/train/{c}/img_{n}.jpg"),
    "ids with dots": ("id_code,diagnosis", "1.2.{n},{c}", "1.2.{n}.png"),
    "fewer test ids": ("id,label", "{n},{c}", "train/{n}.png", "test/{half}.png"),
    "one-hot with full paths": (",path,mel,nv", "{n},{n}.png,{a},{b}", "{n}.png"),
    "one-hot beside a fact": ("image,is_male,mel,nv", "{n},{half},{a},{b}", "{n}.png"),
    "one-hot with exponents": ("image,mel,nv,other", "{n},{a}E+00,{b}E+00,NA", "{n}.png"),
    "one-hot with decimal commas": ("image;mel;nv", "{n};{a},0;{b},0", "{n}.png"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_table_loads_as_published(published, assert_reads, shape):
    assert_reads(*published(*SHAPES[shape]))


def test_a_folder_that_an_archive_holds_twice_counts_once(published, assert_reads):
    table, files = published("image_id,dx", "{n},{c}", "Part_{half}/{n}.jpg")
    shutil.copytree(table.parent / "Part_0", table.parent / "copy_0")
    assert_reads(table, files)


def test_a_split_column_chooses_among_folders_with_the_same_ids(tree, pixels):
    root = tree(*(f"{split}/{n}.png" for split in ("train", "test") for n in range(2)))
    (root / "t.csv").write_text("id,label,split\n0,a,train\n1,b,train\n0,b,test\n")
    data = load_images("manifest", root=root / "t.csv")
    assert np.array_equal(pixels(data.test)[0], Image.open(root / "test/0.png"))
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 1], [1])


@pytest.mark.parametrize(
    ("row", "stored", "table"),
    [
        ("{n}", ("train/{n}.png", "test/{n}.png"), "train.csv"),
        ("{n}", ("all images/{c}/{n}.jpg", "masks/{n}.png"), "t.csv"),
        ("{n}", ("{n}.jpg", "thumbs/{n}.jpg"), "t.csv"),
        ("{n}", ("a/{n}.jpg", "a/{n}.png"), "t.csv"),
        ("{n}", ("Input/{n}.jpg",), "GroundTruth/t.csv"),
        ("scans/{n}.jpg", ("scans/{n}.jpg",), "meta/t.csv"),
        ("{n}.dcm", ("png/{n}.png",), "t.csv"),
    ],
)
def test_a_refusal_names_a_file_and_a_setting_that_reads_it(published, assert_reads, row, stored, table):
    table, files = published("image,label", row + ",{c}", *stored, table=table)
    message, settings = offers(table)
    assert stored[0].format(n=0, c="mel") in message
    assert_reads(table, files, **dict(reversed(settings)))


def test_a_missing_training_image_is_never_taken_from_the_test_folder(published):
    table, files = published("id,label", "{n},{c}", "train/{n}.png", "test/{n}.png")
    files[3].unlink()
    assert offers(table)[1] == [("images", "train"), ("images", "test")]
    assert "row 5: 3: the file is missing" in offers(table, images="train")[0]
    assert (
        len(load_images("manifest", root=table, images="train", skip_unreadable=True, test_fraction=0).train)
        == 7
    )


def test_rows_of_an_absent_folder_are_not_matched_with_another(published):
    table, _ = published("path,label", "set/valid/p{n}/view.png,{c}", "train/p{n}/view.png")
    assert "8 of 8 images cannot be read" in offers(table)[0]


def test_the_images_folder_starts_from_the_table_or_from_here(published, assert_reads, tmp_path, monkeypatch):
    table, files = published("id,label", "{n},{c}", "a/{n}.png", "b/{n}.png")
    monkeypatch.chdir(tmp_path)
    for images in ("a", "set/a", table.parent / "a"):
        assert_reads(table, files, images=images)
    assert "Beside the table are a, b" in offers(table, images="c")[0]


def test_a_table_that_needs_no_search_is_read_as_it_stands(published):
    table, files = published("path,diagnosis", "{n}.png,{c}", "{n}.png", "other/{n}.png")
    files[0].unlink()
    data = load_images("manifest", root=table, skip_unreadable=True)
    assert (len(data.train), data.classes) == (7, [])
    assert any("set data.label_column" in line for line in data.report)


def test_facts_in_a_table_of_paths_are_not_labels(published):
    table, _ = published("path,is_male,smoker", "{n}.png,{half},{a}", "{n}.png")
    assert load_images("manifest", root=table).classes == []


def test_an_unknown_header_is_shown(published, assert_reads):
    table, files = published("scan,dx", "s{n},{c}", "s{n}.png")
    assert re.search("It has scan, dx.*data.path_column", offers(table)[0])
    assert_reads(table, files, path_column="scan")


def test_columns_that_are_not_labels_are_left_alone(published):
    for header, row in (("id,patient", "{n},{half}"), ("id,width", "{n},{n}"), ("id,x,y", "{n},{c},{c}")):
        assert load_images("manifest", root=published(header, row, "{n}.png")[0]).classes == []
    assert "data.label_column" in offers(published("id,dx,diagnosis", "{n},{c},{c}", "{n}.png")[0])[0]


@pytest.mark.parametrize(
    "content",
    [
        "Path,Edema,Fracture\n0,1.0,1.0\n1,,1.0",
        "Path,Edema,Fracture\n0,1.0,\n1,-1.0,\n2,,1.0",
        "image_id,melanoma,keratosis\n0,1,0\n1,0,1\n2,0,0",
        "Image Index,Finding Labels\n0,Mass|Edema\n1,No Finding\n2,Edema|Hernia",
        "image,label\n0,Mass|Edema\n1,Mass",
        "image,labels\n0,scab rust\n1,scab\n2,rust",
        "image_name,tags\n0,haze primary\n1,clear primary\n2,clear water",
        "Id,Target\n0,16 0\n1,0\n2,16\n3,0 7\n4,7",
        "image,label\n0,\"['cat', 'dog']\"\n1,['cat']\n2,['dog']",
        "image,label\n0,cat\n0,dog",
    ],
)
def test_a_multi_label_table_is_refused_by_name(tree, content):
    table = tree(*(f"{n}.png" for n in range(5))) / "t.csv"
    table.write_text(content)
    assert "multi-label" in offers(table)[0]
    assert load_images("manifest", root=table, label_column="none").classes == []


@pytest.mark.parametrize(
    "labels",
    [
        ["hot dog", "dog", "cat"],
        ["orange juice", "orange", "juice"],
        ["Aves;Corvus", "Aves;Pica", "x"],
        ["tabby cat", "tiger cat", "dog"],
    ],
)
def test_a_name_of_several_words_is_one_class(tree, labels):
    table = tree("0.png", "1.png", "2.png") / "t.csv"
    table.write_text("path,label\n" + "".join(f"{n}.png,{label}\n" for n, label in enumerate(labels)))
    assert load_images("manifest", root=table).classes == sorted(labels)


def test_a_stray_cell_among_one_hot_columns_is_refused_by_row(published):
    table, _ = published("image,mel,nv", "{n},{a},{b}", "{n}.jpg")
    table.write_text(table.read_text().replace("2,1,0", "2,#REF!,0"))
    assert "row 4: mel is #REF!" in offers(table)[0]


def test_one_finding_of_a_multi_label_table_can_be_learnt(published, assert_reads):
    table, files = published("Path,Edema,Pleural Effusion", "set/{n}.jpg,1.0,{b}.0", "{n}.jpg")
    assert_reads(table, files, classes=["0.0", "1.0"], label_column="Pleural Effusion")
