import numpy as np
import pytest

from flight.data import ImageSet, load_images
from flight.errors import SetupError

SIZES = {"train": 12, "val": 3, "test": 6}


def medmnist(*channels):
    generator = np.random.default_rng(0)
    arrays = {}
    for split, size in SIZES.items():
        arrays[f"{split}_images"] = generator.integers(256, size=(size, 7, 7, *channels), dtype=np.uint8)
        arrays[f"{split}_labels"] = np.arange(size, dtype=np.uint8)[:, None]
    return arrays


@pytest.fixture
def load(tmp_path):
    def read(arrays, **settings):
        np.savez_compressed(
            tmp_path / "set.npz", **{key: value for key, value in arrays.items() if value is not None}
        )
        return load_images("arrays", root=tmp_path / "set.npz", **settings)

    return read


@pytest.mark.parametrize("channels", [(), (1,), (3,)])
def test_pixels_and_labels_come_back_as_saved(load, pixels, channels):
    arrays = medmnist(*channels)
    for split, data in (("test", load(arrays)), ("val", load(arrays, test_split="val"))):
        assert data.classes == [str(label) for label in range(12)]
        for name, images in (("train", data.train), (split, data.test)):
            assert np.array_equal(pixels(images), arrays[f"{name}_images"].reshape(len(images), 7, 7, -1))
            assert images.labels.tolist() == list(range(SIZES[name]))


@pytest.mark.parametrize(
    ("labels", "classes", "codes"),
    [
        (np.array([10, 2, -1] * 4), ["2", "10"], [1, 0, -1]),
        (np.array([1.0, 0.0, 1.0] * 4), ["0", "1"], [1, 0, 1]),
        (np.array(["dog", "", "cat"] * 4), ["cat", "dog"], [1, -1, 0]),
        (np.eye(3)[[2, 0, 1] * 4], ["0", "1", "2"], [2, 0, 1]),
        (None, [], [-1, -1, -1]),
    ],
)
def test_labels_may_be_numbers_text_one_hot_or_absent(load, labels, classes, codes):
    data = load({"train_images": medmnist()["train_images"], "train_labels": labels}, test_fraction=0)
    assert (data.classes, data.train.labels.tolist()) == (classes, codes * 4)


def test_other_types_are_scaled_by_their_range(load):
    arrays = medmnist(3)

    def scaled(factor, kind):
        return {
            key: (value * np.float64(factor)).astype(kind) if "images" in key else value
            for key, value in arrays.items()
        }

    prints = [
        load(scaled(1 / 255, np.float32)),
        load(scaled(257, np.uint16)),
        load(scaled(1, np.int64), pixel_max=255),
    ]
    assert {data.fingerprint for data in prints} == {load(arrays).fingerprint}
    for kind in (np.int64, np.float32):
        with pytest.raises(SetupError, match=r"data\.pixel_max"):
            load(scaled(1, kind))


def test_the_form_can_be_chosen_and_a_changed_file_is_read_anew(load):
    arrays = medmnist()
    before = load(arrays, size=10, channels=3)
    arrays["test_images"][1] = arrays["train_images"][4]
    after = load(arrays, size=10, channels=3)
    assert (after.train.shape, before.record["duplicates"]) == ((3, 10, 10), [])
    assert after.record["duplicates"] == [{"train": "train_images[4]", "test": "test_images[1]"}]


def test_an_unlabelled_test_split_gives_way_to_val(load):
    assert len(load(medmnist() | {"test_labels": None}).test) == SIZES["val"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_images": None, "x_train": np.zeros(1)}, "no array called train_images.*x_train"),
        ({"train_labels": np.ones((12, 14))}, "multi-label"),
        ({"train_labels": np.zeros(11)}, "one label for each"),
        ({"test_images": None}, "for 0 test_images"),
        ({"train_labels": np.full(12, 0.5)}, "does not hold classes"),
        ({"train_labels": np.array([-1, 1] * 6)}, "use 0 and 1"),
        ({"train_labels": np.array(["a"] * 12)}, "one kind"),
        ({"train_images": np.zeros((12, 7, 7, 7), np.uint8)}, "3D volumes"),
        ({"train_images": np.zeros((12, 3, 7, 7), np.uint8)}, "channels last"),
        ({"train_images": np.full((12, 7, 7), np.nan)}, "NaN"),
        ({"train_images": np.array([None] * 12)}, "never loads pickled"),
        ({"train_labels": np.array([None] * 12)}, "never loads pickled"),
    ],
)
def test_other_forms_are_refused_with_the_cause(load, change, message):
    with pytest.raises(SetupError, match=message):
        load(medmnist() | change)


def test_a_cut_or_foreign_file_is_refused(load, tmp_path):
    load(medmnist())
    path = tmp_path / "set.npz"
    with pytest.raises(SetupError, match="Use data=arrays"):
        load_images("manifest", root=path)
    for content in (path.read_bytes()[:-30], b"", b"path,label\n"):
        path.write_bytes(content)
        with pytest.raises(SetupError, match=r"as an \.npz file"):
            load_images("arrays", root=path)


def test_an_image_set_refuses_channels_last():
    with pytest.raises(SetupError, match="channels last"):
        ImageSet(medmnist(3)["train_images"])
