"""Messages between the server and its workers, over a process group that nothing else can see.

The default group stays uninitialised, so a module's torchmetrics and `sync_dist` cannot mix clients.
"""

import threading
import time
from contextlib import suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
from torch import distributed

from flight.core import signals
from flight.core.codec import decode, encode

SERVER = 0
LOOPBACK = "127.0.0.1"
_IDLE = timedelta(days=30)  # a visit may take any time; a dead peer is noticed by its closed socket
_FAREWELL_SECONDS = 10
_LAST_WORD_SECONDS = 2  # for a message to a peer that has said its last, or died


class Links:
    """One process's end of a star around rank 0.

    A thread per peer fills `inbox` with (peer, message). The message {"ended": reason} is a peer's last, and
    the reason is None if it left in good order. `alarms` holds the messages that end a run, as they arrive.
    """

    def __init__(
        self, store: distributed.Store, rank: int, size: int, loopback: bool, wait: timedelta
    ) -> None:
        self.rank, self.size = rank, size
        self.inbox: SimpleQueue[tuple[int, dict[str, Any]]] = SimpleQueue()
        self.alarms: list[tuple[int, dict[str, Any]]] = []
        gloo: Any = distributed.ProcessGroupGloo
        if loopback:
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname=LOOPBACK)], wait
            self._group = gloo(store, rank, size, options)
        else:
            self._group = gloo(store, rank, size, wait)
        self.peers = list(range(1, size)) if rank == SERVER else [SERVER]
        self._listeners = {
            peer: threading.Thread(target=self._listen, args=(peer,), daemon=True) for peer in self.peers
        }
        for thread in self._listeners.values():
            thread.start()

    def send(self, peer: int, message: dict[str, Any]) -> None:
        """Send plain data and tensors. The loss of a peer is reported through the inbox, not here."""
        self._send(peer, encode(message))

    def close(self) -> None:
        for peer in self.peers:
            self._send(peer, b"")
        deadline = time.monotonic() + _FAREWELL_SECONDS  # for all, as each may still be reading data
        for thread in self._listeners.values():
            thread.join(max(deadline - time.monotonic(), 0))
        if not any(thread.is_alive() for thread in self._listeners.values()):
            self._group = None  # closes the sockets

    def _send(self, peer: int, content: bytes) -> None:
        """gloo may never finish a send during which the peer dies, so wait only as long as its listener lives."""
        parts = [torch.tensor([len(content)])]
        if content:
            parts += [torch.frombuffer(bytearray(content), dtype=torch.uint8), _trailer()]
        writer = threading.Thread(target=self._write, args=(peer, parts), daemon=True)
        with signals.deferred():
            writer.start()
            while writer.is_alive() and self._listeners[peer].is_alive():
                writer.join(0.1)
            writer.join(_LAST_WORD_SECONDS)

    def _write(self, peer: int, parts: list[torch.Tensor]) -> None:
        with suppress(RuntimeError):
            for part in parts:
                self._group.send([part], peer, 0).wait(_IDLE)

    def _listen(self, peer: int) -> None:
        while True:
            try:
                self._group.recv([length := torch.zeros(1, dtype=torch.int64)], peer, 0).wait(_IDLE)
                message: dict[str, Any] = {"ended": None}
                if length.item():
                    content = torch.empty(int(length), dtype=torch.uint8)
                    body = self._group.recv([content], peer, 0)
                    self._group.recv([_trailer()], peer, 0).wait(_IDLE)
                    body.wait(_IDLE)
                    message = decode(content.numpy().tobytes())
            except Exception as error:
                message = {"ended": f"{type(error).__name__}: {error}"}
            if message.keys() & {"ended", "error", "signal"}:
                self.alarms.append((peer, message))
            self.inbox.put((peer, message))
            if "ended" in message:
                return


def _trailer() -> torch.Tensor:
    """Follows each body. When a peer dies, gloo fails the receives that have not begun, but not one under way."""
    return torch.zeros(1, dtype=torch.uint8)
