"""Several slots, whose visits take their steps in turn."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from flight.client.engine import Brief
from flight.client.graph.slot import Slot
from flight.client.one_by_one import LIVE_MODELS, OneByOne
from flight.core import Update
from flight.core.hardware import free_bytes
from flight.core.messages import Job

MOST_LANES = 8  # by default; more keep a GPU no busier
LANES_SHARE = 0.5  # of a GPU's free memory


@dataclass
class _Lane:
    slot: Slot
    turns: Iterator[Update | None]
    update: Update | None = None


class SideBySide(OneByOne):
    def __init__(self, brief: Brief, device: torch.device) -> None:
        super().__init__(brief, device)
        self.width = brief.local.lanes or 1
        self._measured = brief.local.lanes is not None or device.type != "cuda"
        self._idle: list[Slot] = []

    def _train_all(self, jobs: Iterator[Job]) -> Iterator[Update]:
        lanes: deque[_Lane] = deque()  # in the order of the jobs, finished or not
        while True:
            while self._has_room(lanes) and (job := next(jobs, None)):
                lanes.append(self._begin(job) if self._measured else self._begin_and_measure(job))
            if not lanes:
                return
            for lane in lanes:
                if lane.update is None:
                    self._advance(lane)
            while lanes and (update := lanes[0].update):
                lanes.popleft()
                yield update

    def _has_room(self, lanes: deque[_Lane]) -> bool:
        """Finished updates that wait for an earlier one take memory too."""
        return sum(lane.update is None for lane in lanes) < self.width and len(lanes) < 2 * self.width

    def _begin(self, job: Job) -> _Lane:
        owner = 0 if self.brief.same_model else job.client or 0
        if slot := next((slot for slot in self._idle if slot.owner == owner), None):
            self._idle.remove(slot)
        slot = slot or Slot(self.brief, self.device, owner)
        return _Lane(slot, slot.visit(job, self.check))

    def _begin_and_measure(self, job: Job) -> _Lane:
        """The first slot's first step shows how many fit."""
        free, before = free_bytes(self.device), torch.cuda.memory_allocated(self.device)
        lane = self._begin(job)
        self._advance(lane)
        needed = max(torch.cuda.memory_reserved(self.device) - before, 1)
        self.width, self._measured = max(1, min(MOST_LANES, int(LANES_SHARE * free / needed))), True
        return lane

    def _advance(self, lane: _Lane) -> None:
        lane.update = next(lane.turns)
        if lane.update is not None:
            self._idle = [*self._idle, lane.slot][-self.width if self.brief.same_model else -LIVE_MODELS :]
