"""A place in which one client after another trains: a module, a stream, generators and buffers at fixed addresses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from flight.client import visiting
from flight.client.engine import Brief, blamed
from flight.client.graph.loop import GraphLoop
from flight.client.live import LiveModel
from flight.client.replay import Replays
from flight.client.training import Training
from flight.core import Update, seeding
from flight.core.messages import Job


class Slot:
    def __init__(self, brief: Brief, device: torch.device, owner: int) -> None:
        self.owner, self._brief, self._device = owner, brief, device
        self._live = LiveModel(brief.new_model(owner), device, brief.local)
        self._replays, self._visits = Replays(device), 0
        self._buffers: dict[str, Tensor] = {}
        self._host_generators = seeding.get_states()
        cuda = device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if cuda else None
        self._generator = torch.Generator(device) if cuda else None

    def visit(self, job: Job, check: Callable[[], None]) -> Iterator[Update | None]:
        """None after each step, and at last the update.

        Only the steps run on the slot's stream, so that all which outlives the visit belongs to the main one.
        """
        brief, live, stream = self._brief, self._live, self._stream
        with self._turn(job):
            visit = visiting.new_visit(job, brief, self._device)
            visit.buffers, self._visits = self._buffers, self._visits + 1
            if self._buffers:
                torch._foreach_zero_(list(self._buffers.values()))
            visiting.receive(live, visit, brief)
            training = Training(live.model, visit, brief.rules, check)
            turns = GraphLoop(training, brief.precision, self._replays, self._visits).turns()
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream())
        try:
            while True:
                with (
                    self._turn(job),
                    nullcontext() if stream is None else torch.cuda.stream(stream),
                    torch.enable_grad(),
                ):
                    if next(turns, job) is job:
                        break
                yield None
        finally:
            if stream is not None:
                torch.cuda.current_stream().wait_stream(stream)
        with self._turn(job):
            update = visiting.send(live, training, brief)
        yield update

    @contextmanager
    def _turn(self, job: Job) -> Iterator[None]:
        """Make the global generators this slot's own. Graphs that shared one would overwrite each other's draws."""
        seeding.set_states(self._host_generators)
        if self._generator is not None:
            default = torch.cuda.default_generators[self._device.index]
            outer = default.graphsafe_get_state()
            default.graphsafe_set_state(self._generator)
        try:
            with blamed(job):
                yield
        finally:
            self._host_generators = seeding.get_states()
            if self._generator is not None:
                default.graphsafe_set_state(outer)
