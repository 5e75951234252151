import errno
import multiprocessing
import os
import pickle
import re
import shutil
import time
import tracemalloc
from collections import namedtuple

import numpy as np
import pytest
import torch
from PIL import Image

from flight.data import load_images, progress
from flight.data.decoding import cache, ingest
from flight.errors import SetupError


@pytest.fixture
def root(tree):
    return tree(*(f"{number}.png" for number in range(6)))


@pytest.fixture
def load(root, tmp_path):
    return lambda **settings: load_images("folder", root=root, cache=tmp_path / "cache", **settings)


def fail_with(error):
    def fail(*arguments):
        raise error

    return fail


def test_a_second_start_decodes_nothing_whatever_the_seed_or_limit(load, monkeypatch):
    first = load()
    monkeypatch.setattr(ingest, "_read", fail_with(AssertionError("decoded again")))
    assert load(seed=3, limit=2).fingerprint == first.fingerprint


def test_changed_added_and_removed_files_are_noticed(root, load, pixels):
    Image.new("RGB", (8, 8), "red").save(root / "z.bmp")
    earlier, status = load(), (root / "z.bmp").stat()
    while (root / "z.bmp").stat().st_ctime_ns == status.st_ctime_ns:  # until the file system's clock ticks
        Image.new("RGB", (8, 8), "blue").save(root / "z.bmp")
    os.utime(root / "z.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert pixels(load().train)[-1, 0, 0].tolist() == [0, 0, 255]
    assert pixels(earlier.train)[-1, 0, 0].tolist() == [255, 0, 0]
    (root / "z.bmp").unlink()
    assert len(load().train) == 6
    shutil.copy(root / "0.png", root / "new.png")
    assert len(load().train) == 7


@pytest.mark.parametrize("suffix", ["pixels", "json"])
def test_a_damaged_entry_is_rebuilt(load, tmp_path, pixels, suffix):
    before = pixels(load().train)
    os.truncate(next((tmp_path / "cache").rglob(f"*.{suffix}")), 10)
    assert np.array_equal(pixels(load().train), before)


def test_a_fault_of_the_machine_is_neither_skipped_nor_remembered(load, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ingest, "decode", fail_with(OSError(errno.EIO, "Input/output error")))
        with pytest.raises(SetupError, match="Check the disk"):
            load(skip_unreadable=True)
    assert not list((tmp_path / "cache").rglob("*.partial"))
    assert len(load().train) == 6


def test_a_full_disk_is_refused_before_decoding(load, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: namedtuple("Usage", "total free")(1000, 100))
    with pytest.raises(SetupError, match="larger disk"):
        load()


def test_old_versions_go_after_a_week(root, load, tmp_path):
    load()
    (old,) = (tmp_path / "cache").rglob("*.json")
    os.utime(old, (0, time.time() - 8 * 24 * 3600))
    (root / "0.png").unlink()
    load()
    assert len(list((tmp_path / "cache").rglob("*.pixels"))) == 1
    assert not old.exists()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_jobs_that_start_together_build_once_even_if_the_first_dies(tmp_path):
    context = multiprocessing.get_context("fork")
    barrier, builds, results = context.Barrier(4), context.Value("i", 0), context.SimpleQueue()

    def build(writer):
        with builds.get_lock():
            builds.value += 1
        writer.start(2, (1, 1, 2))
        writer.add(b"ab")
        time.sleep(0.05)
        if builds.value == 1:
            os._exit(1)
        writer.add(b"cd")
        return {}

    def job():
        barrier.wait(60)
        results.put(cache.cached(tmp_path, "source", "version", build)[0].tensor.numpy().tobytes())

    jobs = [context.Process(target=job, daemon=True) for _ in range(4)]
    for process in jobs:
        process.start()
    for process in jobs:
        process.join(60)
    assert sorted(process.exitcode for process in jobs) == [0, 0, 0, 1]
    assert [results.get() for _ in range(3)] == [b"abcd"] * 3
    assert builds.value == 2


def test_a_large_set_is_never_held_in_memory(root, load, monkeypatch):
    monkeypatch.setattr(ingest, "MAX_THREADS", 2)
    for number in range(394):
        os.link(root / "0.png", root / f"copy{number}.png")
    load(size=1)
    tracemalloc.start()
    try:
        images = load(size=224).train
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 400 * 3 * 224**2 / 2
    sent = pickle.dumps(images)
    assert len(sent) < 3 * 224**2
    assert torch.equal(pickle.loads(sent)[399][0], images[0][0])


def test_the_number_of_threads_changes_nothing(load, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    many = load().fingerprint
    shutil.rmtree(tmp_path / "cache")
    monkeypatch.setattr(ingest, "MAX_THREADS", 1)
    assert load().fingerprint == many


def test_progress_is_shown_only_for_slow_work(load, capsys, monkeypatch):
    assert list(progress.tracked("abc", 3, "Counting")) == ["a", "b", "c"]
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(progress, "SECONDS", 0)
    load()
    shown = capsys.readouterr()
    assert re.search(r"Decoding images: 100%.* 6/6", shown.err)
    assert shown.out == ""
