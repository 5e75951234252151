"""Test and validation scores, of the global model or client by client."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from lightning import LightningModule

from flight.core import Callback, ClientRule, Round, Run, Visit
from flight.core.contracts import traits
from flight.errors import SetupError
from flight.evaluation.scoring import check_scorable, score


class ScoreMonitor(Callback):
    """Scores one data set that all have in `common`, or else one set for each client.

    Clients' scores are logged with their plain mean, their means by `task_name`, and for `top1` their
    standard deviation and the worst.
    """

    def __init__(self, prefix: str, datasets: Sequence[Any], common: bool) -> None:
        self._probe = _Probe(prefix, datasets, common)

    def rules(self) -> list[ClientRule]:
        return [self._probe]

    def setup(self, run: Run) -> None:
        check_scorable(run.plan.model, self._probe.prefix)
        if not any(len(data) for data in self._probe.datasets):
            raise SetupError(
                f"The data for {self._probe.prefix}/... are empty. Give some, or leave them out."
            )

    def on_evaluate(self, round: Round) -> None:
        probe, plan = self._probe, round.run.plan
        if probe.common and not plan.personal:
            ((_, scores),) = round.share_out(probe, [None])
            for name, value in scores.items():
                round.log(name, value)
            return
        clients = [client for client in range(plan.clients) if probe.common or len(probe.datasets[client])]
        answers = dict(round.query(probe, clients))
        round.log_clients({client: scores for client, (_, scores) in answers.items()})
        by_task = defaultdict(list)
        for task, scores in answers.values():
            for name, value in scores.items() if task else ():
                by_task[f"task/{task}/{name}"].append(value)
        for name, values in by_task.items():
            round.log(name, sum(values) / len(values))
        key = f"{probe.prefix}/top1"
        if top1 := [scores[key] for _, scores in answers.values() if key in scores]:
            mean = statistics.fmean(top1)
            round.log(f"{key}_std", statistics.fmean((value - mean) ** 2 for value in top1) ** 0.5)
            round.log(f"{key}_worst", min(top1))


class _Probe(ClientRule):
    def __init__(self, prefix: str, datasets: Sequence[Any], common: bool) -> None:
        self.prefix, self.datasets, self.common = prefix, datasets, common

    def on_query(self, model: LightningModule, visit: Visit) -> tuple[str | None, dict[str, float]]:
        data = self.datasets[0 if self.common else visit.client or 0]
        return traits(model).task_name, score(model, data, self.prefix, visit)
