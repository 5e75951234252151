"""Starting workers on this machine. Run as a module, this file is such a worker."""

import io
import linecache
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import cloudpickle
import torch
from torch import distributed

from flight.client.choice import new_engine
from flight.client.engine import Brief
from flight.core import signals
from flight.core.hardware import Hardware, numerics, set_numerics
from flight.core.usercode import namespaces
from flight.core.usercode.carrying import roots
from flight.errors import FlightError, Interrupted, RunError, SetupError
from flight.workers.links import SERVER, Links
from flight.workers.serve import reporting, serve

_PATIENCE = timedelta(seconds=60)


@contextmanager
def spawned(brief: Brief, hardware: Hardware, size: int) -> Iterator[Links]:
    """Links to `size` - 1 new processes, which do not outlive the block.

    Each gets the module, the data and the rules through a pipe of its own, as `multiprocessing` would pass them.
    Before it reads those, it is given the module-level and class-level values that its own imports do not yield.
    """
    try:
        torch.save((brief, hardware, numerics()), payload := io.BytesIO(), pickle_module=cloudpickle)
    except Exception as error:
        raise SetupError(
            f"workers={size} must copy the module, the data sets and the rules to other processes, and failed: "
            f"{error}. Open files and connections on first use, or start the ranks with torchrun."
        ) from error
    spaces = namespaces.Namespaces(roots(brief))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}
    children: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="flight-workers-", ignore_cleanup_errors=True) as folder:
        path = str(Path(folder) / "store")
        store = distributed.FileStore(path, -1)
        store.set("hashes", pickle.dumps((spaces.hashes, spaces.sources())))  # type: ignore[arg-type]
        try:
            for rank in range(1, size):
                numbers = (rank, size, payload.tell(), os.getpid())
                command = [sys.executable, "-m", __name__, path, *map(str, numbers)]
                children.append(subprocess.Popen(command, stdin=subprocess.PIPE, env=environment))
            for child in children:
                assert child.stdin is not None
                with suppress(OSError):  # it has ended, which `_await` reports
                    child.stdin.write(payload.getbuffer())
                    child.stdin.flush()
            payload.close()
            _await(store, "compared", children)
            wanted = {
                address for rank in range(1, size) for address in pickle.loads(store.get(f"differing/{rank}"))
            }
            (Path(folder) / "values").write_bytes(spaces.pack(sorted(wanted)))
            store.add("packed", 1)
            _await(store, "ready", children)
            links = Links(store, SERVER, size, True, _PATIENCE)
            try:
                yield links
            finally:
                _end(children)  # they hold nothing, so there is no need to wait for their visits
                links.close()
        finally:
            _end(children)


def _await(store: distributed.Store, step: str, children: list["subprocess.Popen[bytes]"]) -> None:
    while store.add(step, 0) < len(children):
        if any(child.poll() is not None for child in children):
            if store.check(["refusal"]):
                raise SetupError(store.get("refusal").decode())
            raise RunError("A worker ended while it was starting; its error is above. Try workers=1.")
        time.sleep(0.02)


def _end(children: list["subprocess.Popen[bytes]"]) -> None:
    with signals.deferred():
        for child in children:
            child.kill()
            child.wait()
            with suppress(OSError):
                assert child.stdin is not None
                child.stdin.close()


def _leave_with_parent(parent: int) -> None:
    if sys.platform == "win32":  # where a pending read of stdin hangs the import of SciPy's libraries
        import psutil

        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
    else:
        os.read(0, 1)  # returns when the parent's end of the pipe closes, however the parent ended
    os._exit(1)


def _catch_up(store: distributed.Store, rank: int, folder: Path) -> None:
    """Take over what the script has changed in the Python modules and classes that this process imports anew."""
    hashes, sources = pickle.loads(store.get("hashes"))
    linecache.cache.update(sources)
    store.set(f"differing/{rank}", pickle.dumps(namespaces.differing(hashes)))  # type: ignore[arg-type]
    store.add("compared", 1)
    while not store.add("packed", 0):
        time.sleep(0.02)
    try:
        namespaces.adopt((folder / "values").read_bytes())
    except SetupError as error:
        store.set("refusal", str(error))
        sys.exit(2)


def _main(path: str, rank: int, size: int, length: int, parent: int) -> None:
    payload = sys.stdin.buffer.read(length)
    threading.Thread(target=_leave_with_parent, args=(parent,), daemon=True).start()
    store = distributed.FileStore(path, -1)
    _catch_up(store, rank, Path(path).parent)
    brief, hardware, settings = torch.load(io.BytesIO(payload), weights_only=False)
    del payload
    set_numerics(settings)
    device = hardware.device(rank)
    store.add("ready", 1)
    links = Links(store, rank, size, True, _PATIENCE)
    # The server shows these errors to the user.
    with suppress(FlightError, Interrupted), signals.handled(), reporting(links), hardware.applied(device):
        serve(links, new_engine(brief, device))


if __name__ == "__main__":
    _main(sys.argv[1], *map(int, sys.argv[2:]))
