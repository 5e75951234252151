"""Shared file systems, with their errors injected."""

import errno
import os
import re
import shutil
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from flight import SetupError, files
from flight.aggregators import FedDyn
from flight.core import locks
from flight.data.decoding import cache
from flight.experiment.evaluation import evaluate
from flight.runfolder.folder import claimed
from tests.tiny import assert_same, federation, stored

fcntl = pytest.importorskip("fcntl")
FOREIGN = "4242\nanother-node\n"  # the marker of a job that was killed elsewhere


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP], ids=errno.errorcode.get)
def no_flock(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "_QUIET_SECONDS", 0.01)


def two_pixels(writer, between=lambda: None):
    writer.start(2, (1, 1, 1))
    writer.add(b"a")
    between()
    writer.add(b"b")
    return {}


def load(folder, build=two_pixels):
    return cache.cached(folder, "source", "version", build)[0]


@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP])
def test_a_mount_that_syncs_no_folder_holds_a_run(number, tmp_path, monkeypatch):
    federation(aggregator=FedDyn(), output=tmp_path / "local").fit(2)

    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    federation(aggregator=FedDyn(), output=tmp_path / "shared").fit(2)
    assert_same(stored(tmp_path / "shared"), stored(tmp_path / "local"))


@pytest.mark.parametrize(("name", "number"), [("file", errno.EINVAL), (".", errno.EIO)])
def test_any_other_failure_to_sync_is_an_error(name, number, tmp_path, monkeypatch):
    def fsync(_):
        raise OSError(number, os.strerror(number))

    (tmp_path / "file").touch()
    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(files.WriteError):
        files.sync(tmp_path / name)


def test_a_mount_that_reports_no_size_is_not_taken_for_full(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(total=0, used=0, free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert load(tmp_path / "cache").tensor.numpy().tobytes() == b"ab"
    federation(output=tmp_path / "run").fit(1)
    usage = usage._replace(total=10**9)
    with pytest.raises(SetupError, match="Free some space"):
        federation(output=tmp_path / "full").fit(1)


def test_without_locks_a_run_has_one_writer_and_a_dead_ones_marker_is_named(no_flock, tmp_path):
    federation(output=tmp_path).fit(1)
    with claimed(tmp_path), pytest.raises(SetupError, match="Another process is writing"):
        federation(output=tmp_path).fit(2)
    for name in (".lock", ".evaluations.lock"):
        (marker := tmp_path / name).write_text(FOREIGN)
        with pytest.raises(SetupError, match=f"delete {re.escape(str(marker))}:"):
            federation(output=tmp_path).fit(2, overwrite=True)
        marker.unlink()
    federation(output=tmp_path).fit(2)
    assert [row["round"] for row in stored(tmp_path)["rows"]] == [0, 1, 2]


def test_with_locks_nobody_is_told_to_delete_one(tmp_path):
    with claimed(tmp_path), pytest.raises(SetupError, match=r"set another output\.$"), claimed(tmp_path):
        pass


def test_without_locks_the_cache_and_evaluations_outlive_a_killed_job(
    no_flock, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.05)
    (folder := load(tmp_path).path.parent).joinpath(".lock").write_text(FOREIGN)
    next(folder.glob("*.json")).unlink()
    assert load(tmp_path).tensor.numpy().tobytes() == b"ab"
    assert f"delete {folder / '.lock'}" in capsys.readouterr().err
    (marker := tmp_path / ".evaluations.lock").write_text(FOREIGN)
    with evaluate._lock(tmp_path):
        assert marker.read_text() != FOREIGN


def test_a_living_job_renews_its_marker(no_flock, tmp_path, monkeypatch):
    renewed, marker = threading.Event(), tmp_path / ".lock"
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.05)
    monkeypatch.setattr(os, "utime", lambda path, touch=os.utime: (touch(path, (5, 5)), renewed.set()))
    with locks.in_turn(marker, ""):
        assert renewed.wait(60)
        assert marker.stat().st_mtime == 5
    assert not marker.exists()


def test_a_marker_that_is_renewed_is_never_taken(no_flock, tmp_path, monkeypatch):
    (marker := tmp_path / ".lock").write_text(FOREIGN)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0)
    seen = []

    def after_a_renewal(lock, acquired=locks._acquired):
        seen.append(marker.exists())
        os.utime(marker, (0, time.time() + len(seen))) if len(seen) < 5 else marker.unlink()
        return acquired(lock)

    monkeypatch.setattr(locks, "_acquired", after_a_renewal)
    with locks.in_turn(marker, ""):
        assert seen == [True] * 5


def test_two_nodes_that_do_not_see_each_others_locks_both_get_whole_images(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "in_turn", lambda *_: nullcontext())
    begun, finished = threading.Event(), threading.Event()

    def slow(writer):
        return two_pixels(writer, lambda: (begun.set(), finished.wait(60)))

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(load, tmp_path, slow)
        assert begun.wait(60)
        second = load(tmp_path)
        mapped = second.path.stat().st_ino
        finished.set()
        assert first.result().tensor.numpy().tobytes() == second.tensor.numpy().tobytes() == b"ab"
    assert second.path.stat().st_ino == mapped  # on NFS, replacing it would end the job that reads it
    assert not list(tmp_path.rglob("*.partial"))


def test_only_what_a_dead_writer_left_in_the_cache_is_removed(tmp_path, monkeypatch):
    pixels = load(tmp_path).path
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended, monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: ended.pid)
        dead = files.partial_path(pixels)
        patch.setattr(files.socket, "gethostname", lambda: "another-node")
        elsewhere, abandoned = files.partial_path(pixels), files.partial_path(pixels)
    living = files.partial_path(pixels)
    for path in (dead, elsewhere, abandoned, living):
        path.touch()
    os.utime(abandoned, (0, time.time() - 2 * 3600))
    load(tmp_path)
    assert set(tmp_path.rglob("*.partial")) == {elsewhere, living}
