"""Test and validation scores: of the global model or client by client, as a whole and site by site."""

import math
import statistics
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightning import LightningModule

from flight.core import Callback, ClientRule, Round, Run, Visit
from flight.errors import SetupError
from flight.evaluation.confusion import Confusions
from flight.evaluation.features import check_encodes
from flight.evaluation.knn import Places
from flight.evaluation.knn_monitor import own_places
from flight.evaluation.scoring import Marks, Scored, Scorer
from flight.evaluation.sets import Sets
from flight.metrics import PERCENTAGES, direction
from flight.runfolder.record import DIRECTIONS


class Probe(ClientRule):
    """Answers the query (set, site). The set is by default the client's own, and the site the whole."""

    def __init__(self, scorer: Scorer, sets: Sequence[Sets], names: Sequence[str] = ()) -> None:
        self.scorer, self.sets = scorer, sets
        self.owners = {name: client for client, name in enumerate(names)}
        self.own: dict[
            int, list[Places | None]
        ] = {}  # found by the server, as a worker's copies share no memory

    def on_query(self, model: LightningModule, visit: Visit) -> Scored:
        index, site = visit.messages["query"]
        index = (visit.client or 0) if index is None else index
        sets = self.sets[index] if site is None else Sets([self.sets[index].sites[site]])
        sites = [
            name
            for name in sets.sites
            if visit.client is None or self.owners.get(name) in (None, visit.client)
        ]
        return self.scorer(model, sets, visit, sites, self.own.get(index, ()))


class ScoreMonitor(Callback):
    """What all monitors of scores do."""

    def __init__(self, probe: Probe, confusions: Confusions) -> None:
        self._probe, self._confusions, self._prefix = probe, confusions, probe.scorer.prefix

    def rules(self) -> list[ClientRule]:
        return [self._probe]

    def setup(self, run: Run) -> None:
        probe, scorer, plan = self._probe, self._probe.scorer, run.plan
        scorer.check(plan.model)
        if not any(probe.sets):
            raise SetupError(f"The data for {self._prefix}/... are empty. Give some, or leave them out.")
        scorer.precision, self._warned = plan.precision, False
        if scorer.by_knn(plan.model):
            check_encodes(plan.model, scorer.voting.layer)
            for index, sets in enumerate(probe.sets):
                bank = self._own_bank(index, run) if scorer.bank is None else scorer.bank
                probe.own[index] = [own_places(part, bank) for part in sets.parts]

    def _own_bank(self, index: int, run: Run) -> Any:
        return run.plan.data[index]

    def _heeded(self, answers: Iterable[tuple[Any, Scored]], run: Run) -> dict[Any, Scored]:
        """Record the directions that the scores declare, and give the first doubt about them once."""
        heeded = dict(answers)
        for client, answer in heeded.items():
            if declared := {f"{self._prefix}/{name}": sign for name, sign in answer["directions"].items()}:
                run.summary[DIRECTIONS] = declared | run.summary.get(DIRECTIONS, {})
            if answer["doubt"] and not self._warned:
                self._warned, whose = True, "" if client is None else f" of client {client}"
                warnings.warn(f"{self._prefix}/top1{whose}: {answer['doubt']}", stacklevel=2)
        return heeded

    def _log_mean(self, round: Round, key: str, marks: Iterable[Marks]) -> dict[str, float]:
        """Log `<key>/...` as the plain means over those that have each score, and return them."""
        marks = list(marks)
        means = means_of(marks)
        for name, mean in means.items():
            round.log(f"{key}/{name}", mean)
        self._confusions.add(key, [each["counts"] for each in marks])
        return means

    def _log_spread(self, round: Round, key: str, marks: Iterable[Marks]) -> None:
        for name, column in _columns(marks).items():
            if name == "top1":
                mean = statistics.fmean(column)
                round.log(f"{key}/top1_std", statistics.fmean((value - mean) ** 2 for value in column) ** 0.5)
            if name in PERCENTAGES:
                round.log(f"{key}/{name}_worst", _worst(column, 1))

    def _log_clients(self, round: Round, answers: Mapping[int, Scored]) -> None:
        tasks = defaultdict(list)
        for client, answer in answers.items():
            for name, value in answer["scores"].items():
                round.log(f"{self._prefix}/{name}", value, client)
            tasks[answer["task"]].append(answer)
        # The classes of different tasks do not add up.
        blind: list[Marks] = [{"scores": each["scores"], "counts": None} for each in answers.values()]
        self._log_mean(round, self._prefix, blind if len(tasks) > 1 else answers.values())
        for task, own in tasks.items():
            if task:
                self._log_mean(round, f"task/{task}/{self._prefix}", own)
        self._log_spread(round, self._prefix, answers.values())

    def _log_sites(self, round: Round, sites: Mapping[str, Sequence[Marks]], scope: str = "") -> None:
        means: list[Marks] = [
            {"scores": self._log_mean(round, f"{scope}site/{name}/{self._prefix}", marks), "counts": None}
            for name, marks in sites.items()
        ]
        for name, column in _columns(means).items():
            if sign := direction(f"{self._prefix}/{name}", round.run.summary.get(DIRECTIONS)):
                round.log(f"{scope}{self._prefix}/{name}_worst_site", _worst(column, sign))


class CommonScores(ScoreMonitor):
    """Scores data that all have in common, by the global model or else by every client's.

    Among clients' own models, a site's part is scored by the client of that name, if there is one.
    """

    def on_evaluate(self, round: Round) -> None:
        plan = round.run.plan
        if plan.personal:
            self._score_clients(round)
        if plan.has_global:
            self._score_global(round, "global/" if plan.personal else "")

    def _score_global(self, round: Round, scope: str) -> None:
        probe, names = self._probe, list(self._probe.sets[0].sites)
        (whole,) = self._heeded(
            zip([None], round.share_out(probe, [(0, None)]), strict=True), round.run
        ).values()
        self._log_mean(round, scope + self._prefix, [whole])
        apart = whole["sites"].values() or round.share_out(probe, [(0, name) for name in names])
        self._log_sites(round, {name: [marks] for name, marks in zip(names, apart, strict=True)}, scope)
        if (worst := f"{scope}{self._prefix}/top1_worst") + "_site" in round.row:
            round.log(worst, round.row[f"{worst}_site"])

    def _score_clients(self, round: Round) -> None:
        probe, everyone = self._probe, range(round.run.plan.clients)
        answers = self._heeded(round.query(probe, everyone, (0, None)), round.run)
        self._log_clients(round, answers)
        sites: dict[str, list[Marks]] = {}
        for name in probe.sets[0].sites:
            clients = [probe.owners[name]] if name in probe.owners else everyone
            sites[name] = [answers[each]["sites"][name] for each in clients if name in answers[each]["sites"]]
            left = [each for each in clients if name not in answers[each]["sites"]]
            sites[name] += [answer for _, answer in round.query(probe, left, (0, name))]
        self._log_sites(round, sites)


class OwnScores(ScoreMonitor):
    """Scores each client on a set of its own. A client that has a name is also logged as that site."""

    def on_evaluate(self, round: Round) -> None:
        probe, plan = self._probe, round.run.plan
        clients = [client for client, sets in enumerate(probe.sets) if sets]
        answers = self._heeded(round.query(probe, clients, (None, None)), round.run)
        self._log_clients(round, answers)
        self._log_sites(round, {name: [answers[own]] for name, own in probe.owners.items() if own in answers})
        if plan.personal and plan.has_global and not probe.scorer.by_knn(plan.model):
            shared = list(round.share_out(probe, [(client, None) for client in clients]))
            self._log_mean(round, f"global/{self._prefix}", shared)
            self._log_spread(round, f"global/{self._prefix}", shared)


def means_of(marks: Iterable[Marks]) -> dict[str, float]:
    return {name: sum(column) / len(column) for name, column in _columns(marks).items()}


def _columns(marks: Iterable[Marks]) -> dict[str, list[float]]:
    found = defaultdict(list)
    for each in marks:
        for name, value in each["scores"].items():
            found[name].append(value)
    return found


def _worst(values: Sequence[float], sign: int) -> float:
    return math.nan if any(map(math.isnan, values)) else min(values, key=lambda value: sign * value)
