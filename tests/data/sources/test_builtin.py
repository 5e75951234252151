import gzip
import hashlib
import inspect
import pickle
import socket
import struct
import tarfile
import urllib.request
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import yaml
from sklearn.datasets import load_digits
from torchvision import datasets

from flight.data import load_images
from flight.data.sources.builtin import IDX_FILES
from flight.errors import SetupError

IMAGES = np.random.default_rng(0).integers(256, size=(8, 28, 28), dtype=np.uint8)
LABELS = np.uint8([9, 0, 0, 3, 0, 2, 7, 2])


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def refuse(*arguments, **keywords):
        raise URLError("no route")

    monkeypatch.setattr(urllib.request, "urlopen", refuse)


def write_idx(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(IDX_FILES, (IMAGES, LABELS, IMAGES[:2], LABELS[:2]), strict=True):
        head = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
        (folder / f"{name}.gz").write_bytes(gzip.compress(head + array.tobytes()))


def test_digits_are_scikit_learns_with_one_test_split_for_all_seeds(pixels):
    data, theirs = load_images("digits", size=8), load_digits()
    assert (len(data.train), len(data.test)) == (1400, 397)
    assert sorted(data.train.rows.tolist() + data.test.rows.tolist()) == list(range(1797))
    assert np.allclose(pixels(data.test)[..., 0] / 255, theirs.images[data.test.rows] / 16, atol=0.002)
    assert data.test.labels.tolist() == theirs.target[data.test.rows].tolist()
    assert load_images("digits", size=8, seed=1).test.fingerprint() == data.test.fingerprint()


def test_limits_are_stratified_and_only_the_training_one_follows_the_seed():
    first, other = (load_images("digits", size=8, seed=seed, limit=100, test_limit=50) for seed in (0, 1))
    assert np.bincount(first.train.labels).tolist() == [10] * 10
    assert first.train.rows.tolist() != other.train.rows.tolist()
    assert first.test.rows.tolist() == other.test.rows.tolist()


def test_a_folder_of_idx_files_is_read_as_it_is(tmp_path, pixels):
    write_idx(tmp_path)
    data = load_images("fashion_mnist", root=tmp_path)
    assert np.array_equal(pixels(data.train)[..., 0], IMAGES)
    assert (data.test.labels.tolist(), data.classes[9]) == ([9, 0], "Ankle boot")
    assert len(list(tmp_path.iterdir())) == 4
    assert load_images("fashion_mnist", root=tmp_path, size=32, channels=3).train.shape == (3, 32, 32)
    with pytest.raises(SetupError, match="holds fashion_mnist"):
        load_images("mnist", root=tmp_path)
    (tmp_path / f"{IDX_FILES[0]}.gz").write_bytes(b"\x1f\x8b\x08")
    with pytest.raises(SetupError, match="fetch it again"):
        load_images("fashion_mnist", root=tmp_path)


def test_idx_files_are_downloaded_once(tmp_path, monkeypatch, pixels):
    write_idx(tmp_path / "mirror")
    files = [
        (file.name, hashlib.md5(file.read_bytes()).hexdigest()) for file in (tmp_path / "mirror").iterdir()
    ]
    monkeypatch.setattr(datasets.FashionMNIST, "resources", files)
    fetched = serve(monkeypatch, tmp_path / "mirror")
    for _ in range(2):
        data = load_images("fashion_mnist", cache=tmp_path / "cache")
    assert sorted(fetched) == sorted(name for name, _ in files)
    assert np.array_equal(pixels(data.train)[..., 0], IMAGES)


def serve(monkeypatch, folder):
    """Answer torchvision's requests from a folder, and note them."""
    fetched = []

    def retrieve(url, path, *rest):
        fetched.append(url.rpartition("/")[2])
        Path(path).write_bytes((folder / fetched[-1]).read_bytes())

    monkeypatch.setattr(datasets.utils, "_get_redirect_url", lambda url, **keywords: url)
    monkeypatch.setattr(datasets.utils, "_urlretrieve", retrieve)
    return fetched


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_is_downloaded_once(tmp_path, monkeypatch, pixels, name):
    kind = getattr(datasets, name.upper())
    planes = np.random.default_rng(0).integers(256, size=(2, 3072), dtype=np.uint8)
    content = pickle.dumps({"data": planes, "labels": [1, 0], kind.meta["key"]: ["a", "b"]})
    (tmp_path / "part").write_bytes(content)
    with tarfile.open(tmp_path / kind.filename, "w:gz") as archive:
        archive.add(tmp_path / "part", f"{kind.base_folder}/part")
    digest = hashlib.md5(content).hexdigest()
    monkeypatch.setattr(kind, "train_list", [["part", digest]])
    monkeypatch.setattr(kind, "test_list", [["part", digest]])
    monkeypatch.setattr(kind, "meta", {**kind.meta, "filename": "part", "md5": digest})
    monkeypatch.setattr(kind, "tgz_md5", hashlib.md5((tmp_path / kind.filename).read_bytes()).hexdigest())
    fetched = serve(monkeypatch, tmp_path)
    for _ in range(2):
        data = load_images(name, root=tmp_path / "root")
    assert fetched == [kind.filename]
    assert (data.classes, data.train.labels.tolist()) == (["a", "b"], [1, 0])
    assert np.array_equal(pixels(data.train)[1], kind(tmp_path / "root")[1][0])


@pytest.mark.parametrize("download", [True, False])
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mnist", "t10k-labels-idx1-ubyte.gz"),
        ("fashion_mnist", "train-images-idx3-ubyte.gz"),
        ("cifar10", "cifar-10-python.tar.gz"),
        ("cifar100", "cifar-100-python.tar.gz"),
    ],
)
def test_without_a_network_one_message_says_which_files_to_put_where(tmp_path, name, file, download):
    with pytest.raises(SetupError, match=f"Fetch .*{file}.* in {tmp_path}") as caught:
        load_images(name, root=tmp_path, download=download)
    assert "\n" not in str(caught.value)
    assert socket.getdefaulttimeout() is None


@pytest.mark.parametrize(
    "bad", [{"limit": 0}, {"size": 2.5}, {"channels": 2}, {"root": "x"}, {"layout": "class"}, {"fit": "pad"}]
)
def test_bad_or_idle_settings_are_named(bad):
    with pytest.raises(SetupError, match=f"data.{next(iter(bad))}"):
        load_images("digits", **bad)


def test_the_config_files_hold_the_defaults_of_the_function():
    files = list((Path(__file__).parents[3] / "conf" / "data").glob("*.yaml"))
    files = [file for file in files if file.stem not in ("mixed", "text")]  # these have loaders of their own
    assert len(files) == 8
    for file in files:
        settings = yaml.safe_load(file.read_text())
        assert settings.pop("name") == file.stem
        assert settings.items() <= inspect.unwrap(load_images).__kwdefaults__.items()
