"""Joining the ranks that torchrun or srun started."""

import itertools
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

from torch import distributed

from flight.errors import SetupError
from flight.workers.links import LOOPBACK, Links
from flight.workers.ranks import Ranks
from flight.workers.serve import reporting

PATIENCE = timedelta(minutes=30)  # other ranks may still be decoding their images
_runs = itertools.count()


@contextmanager
def joined(ranks: Ranks) -> Iterator[Links | None]:
    """Links to the other ranks, if there are any, which learn of whatever error ends the block.

    Every rank enters this once for each run, so that one launch can serve a sweep.
    """
    if ranks.size == 1:
        yield None
        return
    address = _address(ranks)
    prefix = f"flight/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_runs)}"
    store = distributed.PrefixStore(prefix, _store(ranks, address))
    links = Links(store, ranks.rank, ranks.size, ranks.one_machine or address.host == LOOPBACK, PATIENCE)
    with reporting(links):
        yield links


@dataclass(frozen=True)
class _Address:
    host: str
    port: int


def _address(ranks: Ranks) -> _Address:
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if ranks.launcher == "srun":
        from lightning.pytorch.plugins.environments import SLURMEnvironment

        nodes = os.environ.get("SLURM_STEP_NODELIST", "")
        host = LOOPBACK if ranks.one_machine else host or SLURMEnvironment.resolve_root_node_address(nodes)
        port = port or str(15000 + int(os.environ.get("SLURM_JOB_ID", 0)) % 10000)
    if not host or not port:
        raise SetupError(
            f"This is rank {ranks.rank} of {ranks.size}: set MASTER_ADDR and MASTER_PORT to rank 0's."
        )
    return _Address(host, int(port))


@cache
def _store(ranks: Ranks, address: _Address) -> distributed.Store:
    if ranks.rank or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return distributed.TCPStore(address.host, address.port, timeout=PATIENCE)
    # Left to itself, the store would listen on every interface.
    private = ranks.one_machine or address.host == LOOPBACK
    try:
        listener = socket.create_server((address.host if private else "", address.port), backlog=1024)
    except OSError as error:
        raise SetupError(
            f"Cannot listen on port {address.port} ({error.strerror}): set MASTER_PORT."
        ) from error
    return distributed.TCPStore(
        address.host,
        address.port,
        is_master=True,
        timeout=PATIENCE,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
