"""Where the ranks of one launch meet: a key-value store that rank 0 or torchrun serves."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

from torch import distributed

from flight.errors import FlightError, SetupError
from flight.workers.links import LOOPBACK, SERVER
from flight.workers.ranks import Ranks, number

ANSWER = timedelta(minutes=5)  # for a process that is known to be there
_FIRST_PORT, _PORTS = 15000, 10000
# No two steps of a job share a port, and those of an array's neighbouring jobs lie far apart.
_STEP_STRIDE = 997


@dataclass
class Venue:
    """It lasts as long as the process, and so serves every run of a sweep.

    Args:
        ranks: This process's place among the others.
        host: The machine that serves the store.
        port: The store's port.
        name: The prefix of this launch's keys in the store.
        met: The name of the last attempt at which all the ranks met here.
        failure: The error with which a meeting here has failed.
    """

    ranks: Ranks
    host: str
    port: int
    name: str
    met: str | None = None
    failure: FlightError | None = None  # after which the ranks are out of step for good
    _store: distributed.Store | None = None

    @property
    def is_private(self) -> bool:
        """Whether all the ranks are on this machine, so that no socket need be open to others."""
        return self.ranks.one_machine or self.host == LOOPBACK

    def open(self) -> distributed.Store | None:
        """The store, or None while nobody serves it yet."""
        if self._store is None:
            serves = self.ranks.rank == SERVER and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
            if not serves and not self._answers():
                return None
            # The store on libuv may refuse a given socket in older torch, and torch for Windows lacks it.
            store = distributed.TCPStore(
                self.host,
                self.port,
                is_master=serves,
                timeout=ANSWER,
                wait_for_workers=False,
                master_listen_fd=self._listen() if serves else None,
                use_libuv=False,
            )
            self._store = distributed.PrefixStore(self.name, store)
        return self._store

    def sign_off(self) -> None:
        """Say that rank 0 has ended. torchrun's store outlives it, and after a status of 0 so do the other ranks."""
        with suppress(RuntimeError):  # the store has gone first
            if self._store is not None:
                self._store.set(f"{self.met}/ended", "")

    def _answers(self) -> bool:
        try:
            socket.create_connection((self.host, self.port), timeout=5).close()
        except OSError:
            return False
        return True

    def _listen(self) -> int:
        """Left to itself, the store would listen on every interface."""
        try:
            return socket.create_server(
                (self.host if self.is_private else "", self.port), backlog=1024
            ).detach()
        except OSError as error:
            raise SetupError(
                f"Cannot listen on port {self.port} ({error.strerror}): set MASTER_PORT to a free one."
            ) from error


def find_venue(ranks: Ranks) -> Venue:
    """Read the venue off the launcher's variables. Equal variables give the same object."""
    host, port, name = os.environ.get("MASTER_ADDR"), number("MASTER_PORT"), "flight"
    if ranks.launcher == "srun":
        from lightning.pytorch.plugins.environments import SLURMEnvironment

        nodes = os.environ.get("SLURM_STEP_NODELIST", "")
        host = LOOPBACK if ranks.one_machine else host or SLURMEnvironment.resolve_root_node_address(nodes)
        job, step = number("SLURM_JOB_ID"), number("SLURM_STEP_ID")
        port = port or _FIRST_PORT + (job + _STEP_STRIDE * step) % _PORTS
        name = f"flight/{job}.{step}"  # so that steps that do get one port cannot take each other's ranks
    if not host or not 0 < port < 2**16:
        raise SetupError(
            f"This is rank {ranks.rank} of {ranks.size}: set MASTER_ADDR and MASTER_PORT to rank 0's."
        )
    return _venue(ranks, host, port, name)


_venue = cache(Venue)
