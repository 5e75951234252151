"""Turns the signals that end a job into `Interrupted`, promptly but never in the middle of a save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from flight.errors import Interrupted

SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name))
_received: list[int] = []
_deferring: list[None] = []


def check() -> None:
    """Raise for a signal that was deferred, or whose exception something swallowed."""
    if _received and not _deferring:
        raise Interrupted(_received[0])


def _handle(number: int, frame: FrameType | None) -> None:
    _received.append(number)
    if len(_received) == 1:  # a second signal must not cut short the tidying up after the first
        check()


@contextmanager
def handled() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.signal(number, _handle) for number in SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _received.clear()


@contextmanager
def deferred() -> Iterator[None]:
    """Keep signals from raising in a block. The next `check` raises for them."""
    _deferring.append(None)
    try:
        yield
    finally:
        _deferring.pop()
