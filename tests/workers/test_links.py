import threading
from datetime import timedelta
from types import SimpleNamespace

from flight.workers import links


class Dying:
    """A group whose peer dies during a send. As can happen in gloo, only the receive is told."""

    def __init__(self):
        self.died, self.released = threading.Event(), threading.Event()
        self.outwaited = False

    def send(self, *_):
        self.died.set()
        return SimpleNamespace(wait=self.stuck)

    def stuck(self, _):
        self.outwaited = not self.released.wait(60)
        raise RuntimeError("timed out")

    def recv(self, *_):
        self.died.wait()
        raise RuntimeError("connection reset")


def test_a_send_is_given_up_when_its_peer_dies(monkeypatch):
    group = Dying()
    monkeypatch.setattr(links.distributed, "ProcessGroupGloo", lambda *_: group)
    monkeypatch.setattr(links, "_LAST_WORD_SECONDS", 0)
    server = links.Links(None, 0, 2, False, timedelta(seconds=1))
    server.send(1, {"ticket": 0})
    server.close()
    group.released.set()
    assert not group.outwaited
    assert server.inbox.get_nowait() == (1, {"ended": "RuntimeError: connection reset"})


def test_a_peer_that_dies_within_a_body_is_reported(monkeypatch):
    group = Dying()

    def reset(_):
        raise RuntimeError("connection reset")

    waits = iter([lambda _: None, group.stuck, reset])  # the length, the body, and whatever follows

    def recv(tensors, *_):
        tensors[0].fill_(100)
        return SimpleNamespace(wait=next(waits))

    monkeypatch.setattr(links.distributed, "ProcessGroupGloo", lambda *_: SimpleNamespace(recv=recv))
    server = links.Links(None, 0, 2, False, timedelta(seconds=1))
    assert server.inbox.get() == (1, {"ended": "RuntimeError: connection reset"})
