"""The plain engine: one job after another, under a Trainer or the lean loop."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import torch

from flight.client import visiting
from flight.client.clock import Clock
from flight.client.engine import Brief, blamed
from flight.client.live import LiveModel
from flight.client.phases import Phases
from flight.client.stand_in import StandIn
from flight.core import Update, Visit, signals
from flight.core.codec import copy_to
from flight.core.messages import MODEL, Job
from flight.core.visit import EXTRA, PRIVATE

LIVE_MODELS = 8  # modules kept built when clients differ


class OneByOne:
    """The other engines derive from it, since they answer queries in the same way."""

    width = 1

    def __init__(self, brief: Brief, device: torch.device) -> None:
        self.brief, self.device = brief, device
        self.check: Callable[[], None] = signals.check
        self._models: OrderedDict[int, LiveModel] = OrderedDict()

    def run(self, jobs: Iterable[Job]) -> Iterator[Any]:
        for trains, run in groupby(jobs, lambda job: job.rule is None):
            serve = self._train_all if trains else partial(map, self._run)
            yield from serve(run)

    def _train_all(self, jobs: Iterator[Job]) -> Iterator[Update]:
        return map(self._run, jobs)

    def _run(self, job: Job) -> Any:
        with blamed(job):
            self.check()
            live, visit = self._live(job.client or 0), visiting.new_visit(job, self.brief, self.device)
            return self._train(live, visit) if job.rule is None else self._answer(live, visit, job)

    def _live(self, client: int) -> LiveModel:
        brief = self.brief
        key = 0 if brief.same_model else client
        live = self._models.pop(key, None) or LiveModel(brief.new_model(key), self.device, brief.local)
        self._models[key] = live
        if len(self._models) > LIVE_MODELS:
            self._models.popitem(last=False)
        return live

    def _train(self, live: LiveModel, visit: Visit) -> Update:
        visiting.receive(live, visit, self.brief)
        return visiting.send(live, Phases(live, self.brief, self.check).run(visit), self.brief)

    def _answer(self, live: LiveModel, visit: Visit, job: Job) -> Any:
        visiting.load(live, visit)
        data = self.brief.data[job.client or 0]  # the global model is on client 0's clock
        clock = Clock.of(visit.local, data, job.round, self.brief.schedule_rounds)
        StandIn(live.model, training=False, **clock._asdict())
        live.model.eval()
        visit.phases = Phases(live, self.brief, self.check).further
        with torch.no_grad():
            for rule in self.brief.rules if job.scored else ():
                rule.personalize(live.model, visit)
            if job.rule == MODEL:
                return copy_to({PRIVATE: live.tensors, EXTRA: live.extra_state()}, self.device)
            return copy_to(self.brief.rules[job.rule or 0].on_query(live.model, visit), self.device)
