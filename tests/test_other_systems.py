"""What Windows, macOS and MPS do otherwise, imitated on Linux."""

import ast
import errno
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from PIL import Image

import flight
from flight import files
from flight.aggregators import FedDyn
from flight.cli import messages
from flight.core import seeding
from flight.core.batches import to_device
from flight.data.augment import geometry
from flight.data.decoding.forms import Form
from flight.errors import limits
from flight.experiment.evaluation import predict
from tests.tiny import assert_same, federation, stored

POSIX_ONLY = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios", "tty"}


def test_the_source_imports_nothing_that_windows_lacks_and_names_each_encoding():
    faults = []
    for path in Path(flight.__file__).parent.rglob("*.py"):
        tree = ast.parse(path.read_bytes())
        for node in tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = (
                    [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
                )
                faults += [f"{path}: {name}" for name in POSIX_ONLY.intersection(names)]
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            method = getattr(call.func, "attr", None)
            if method == "open" or getattr(call.func, "id", None) == "open":
                modes = [each.value for each in call.args if isinstance(each, ast.Constant)]
                is_text = "b" not in modes[-1] if modes else method is None
            else:
                is_text = (method, len(call.args)) in (("read_text", 0), ("write_text", 1))
            if is_text and "encoding" not in {each.arg for each in call.keywords}:
                faults.append(f"{path}:{call.lineno}")
    assert faults == []


def test_a_run_is_written_continued_and_replaced_under_the_rules_of_windows(tmp_path, monkeypatch):
    fcntl = pytest.importorskip("fcntl")
    federation(aggregator=FedDyn(), output=tmp_path / "linux").fit(2)

    def open_no_folder(path, flags, *more, opening=os.open, **options):
        if os.path.isdir(path) and ".replaced" not in str(path) and not options:  # which Linux's rmtree opens
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return opening(path, flags, *more, **options)

    def sync_for_writers(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")

    monkeypatch.setattr(os, "open", open_no_folder)
    monkeypatch.setattr(os, "fsync", sync_for_writers)
    monkeypatch.delattr(os, "sysconf")
    monkeypatch.setitem(sys.modules, "resource", None)
    assert limits.memory() == psutil.virtual_memory().total
    for rounds, overwrite in ((1, False), (1, True), (2, False)):
        federation(aggregator=FedDyn(), output=tmp_path / "windows").fit(rounds, overwrite)
    assert_same(stored(tmp_path / "windows"), stored(tmp_path / "linux"))


@pytest.mark.parametrize(("refusals", "content"), [(2, b"new"), (100, b"old")])
def test_a_file_that_someone_is_reading_is_replaced_once_they_let_go(
    refusals, content, tmp_path, monkeypatch
):
    def replace(source, target, countdown=iter(range(refusals))):  # noqa: B008
        if next(countdown, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        os.replace(source, target)

    (path := tmp_path / "summary.json").write_bytes(b"old")
    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(files, "_REPLACE_PAUSES", (0, 0, 0))
    if content == b"new":
        files.write_atomic(path, b"new")
    else:
        with pytest.raises(files.WriteError, match=r"summary\.json"):
            files.write_atomic(path, b"new")
    assert (path.read_bytes(), os.listdir(tmp_path)) == (content, [path.name])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the process's maps")
def test_predictions_let_go_of_their_pixels_before_removing_them(tmp_path):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "image.png")
    with predict._decoded(tmp_path, Form(size=8, channels=3), False) as (_, images):
        scratch = images._pixels.path
        assert str(scratch) in Path("/proc/self/maps").read_text()
    assert str(scratch) not in Path("/proc/self/maps").read_text()
    assert not scratch.exists()


def test_the_warning_signal_gives_138_whatever_its_number(monkeypatch):
    on_macos = SimpleNamespace(Signals=lambda number: SimpleNamespace(name={30: "SIGUSR1"}[number]))
    assert messages.explain(flight.Interrupted(signal.SIGTERM)) == 143
    (error := flight.Interrupted(signal.SIGTERM)).signal = 30
    monkeypatch.setattr(messages, "signal", on_macos)
    assert messages.explain(error) == 138


@pytest.mark.parametrize(("device", "non_blocking"), [("mps", False), ("cuda", True)])
def test_only_cuda_copies_a_batch_without_waiting(device, non_blocking, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, non_blocking: non_blocking)
    assert to_device([torch.zeros(1)], torch.device(device)) == [non_blocking]


def test_large_images_are_cropped_on_mps_without_border_padding(monkeypatch):
    class OnMps(torch.Tensor):
        is_mps = True

    def as_on_mps(*given, padding_mode, sample=geometry.F.grid_sample, **options):
        assert padding_mode != "border"
        return sample(*given, padding_mode=padding_mode, **options)

    images = torch.rand(2, 1, 150, 131, generator=torch.Generator().manual_seed(0))
    crop = torch.tensor([[0.0, 0, 150, 131], [100, 90, 50, 41]]), torch.tensor([True, False])
    expected = geometry.resized_crop(images, *crop)
    monkeypatch.setattr(geometry.F, "grid_sample", as_on_mps)
    assert (geometry.resized_crop(images.as_subclass(OnMps), *crop) - expected).abs().max() < 1e-4


def test_a_seeded_block_puts_the_generator_of_mps_back(monkeypatch):
    states = ["before"]
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda: states[-1])
    monkeypatch.setattr(torch.mps, "set_rng_state", states.append)
    monkeypatch.setattr(torch.mps, "manual_seed", states.append)
    with seeding.seeded(7, torch.device("mps")):
        pass
    assert states == ["before", 7, "before"]
