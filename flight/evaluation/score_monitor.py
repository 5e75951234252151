"""Test and validation scores, of the global model or client by client."""

import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from lightning import LightningModule

from flight.core import Callback, ClientRule, Round, Run, Visit
from flight.errors import SetupError
from flight.evaluation.features import check_encodes
from flight.evaluation.knn import Places, Voting
from flight.evaluation.knn_monitor import own_places
from flight.evaluation.scoring import Scored, check_scorable, score, scored_by_knn
from flight.runfolder.record import DIRECTIONS


class ScoreMonitor(Callback):
    """Scores one data set that all have in `common`, or else one set for each client.

    Clients' scores are logged with their plain mean, their means by `task_name`, and for `top1` their
    standard deviation and the worst.
    """

    def __init__(self, prefix: str, datasets: Sequence[Any], common: bool, voting: Voting) -> None:
        self._probe = _Probe(prefix, datasets, common, voting)

    def rules(self) -> list[ClientRule]:
        return [self._probe]

    def setup(self, run: Run) -> None:
        check_scorable(run.plan.model, self._probe.prefix)
        if not any(len(data) for data in self._probe.datasets):
            raise SetupError(
                f"The data for {self._probe.prefix}/... are empty. Give some, or leave them out."
            )
        probe, self._warned = self._probe, False
        if scored_by_knn(run.plan.model, probe.prefix):
            check_encodes(run.plan.model, probe.voting.layer)
            probe.own = dict(enumerate(map(own_places, probe.datasets, run.plan.data)))

    def on_evaluate(self, round: Round) -> None:
        probe, plan = self._probe, round.run.plan
        if probe.common and not plan.personal:
            (answer,) = round.share_out(probe, [None])
            self._heed({None: answer}, round.run)
            for name, value in answer["scores"].items():
                round.log(name, value)
            return
        clients = [client for client in range(plan.clients) if probe.common or len(probe.datasets[client])]
        answers = dict(round.query(probe, clients))
        self._heed(answers, round.run)
        round.log_clients({client: answer["scores"] for client, answer in answers.items()})
        by_task = defaultdict(list)
        for answer in answers.values():
            for name, value in answer["scores"].items() if answer["task"] else ():
                by_task[f"task/{answer['task']}/{name}"].append(value)
        for name, values in by_task.items():
            round.log(name, sum(values) / len(values))
        key = f"{probe.prefix}/top1"
        if top1 := [answer["scores"][key] for answer in answers.values() if key in answer["scores"]]:
            mean = statistics.fmean(top1)
            round.log(f"{key}_std", statistics.fmean((value - mean) ** 2 for value in top1) ** 0.5)
            round.log(f"{key}_worst", math.nan if math.isnan(mean) else min(top1))

    def _heed(self, answers: Mapping[Any, Scored], run: Run) -> None:
        """Record the directions that the scores declare, and give the first doubt about them once."""
        for client, answer in answers.items():
            if answer["directions"]:
                run.summary[DIRECTIONS] = answer["directions"] | run.summary.get(DIRECTIONS, {})
            if answer["doubt"] and not self._warned:
                self._warned = True
                warnings.warn(
                    f"{self._probe.prefix}/top1 of client {client}: {answer['doubt']}", stacklevel=2
                )


class _Probe(ClientRule):
    def __init__(self, prefix: str, datasets: Sequence[Any], common: bool, voting: Voting) -> None:
        self.prefix, self.datasets, self.common, self.voting = prefix, datasets, common, voting
        self.own: dict[int, Places | None] = {}  # found by the server, as a worker's copies share no memory

    def on_query(self, model: LightningModule, visit: Visit) -> Scored:
        index = 0 if self.common else visit.client or 0
        return score(model, self.datasets[index], self.prefix, visit, self.voting, self.own.get(index))
