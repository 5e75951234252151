"""Scores of clients that take no part in training."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from lightning import LightningModule
from torch.nn.modules.batchnorm import _BatchNorm

from flight.core import ClientRule, Round, Run, Visit
from flight.core.batches import place
from flight.core.rule import overrides
from flight.core.sharing import auxiliary_names
from flight.core.weights import named_tensors
from flight.data.overlap import places
from flight.errors import SetupError
from flight.evaluation.confusion import Confusions
from flight.evaluation.score_monitor import Probe, ScoreMonitor, means_of
from flight.evaluation.scoring import Marks, Scored, Scorer
from flight.evaluation.sets import Sets

Unseen = tuple[str | None, Any, Any]  # a client's name if it has one, its adaptation set and its test set
_SETTLED = 1e-3  # the share of their initial values up to which running statistics count as a client's own


class UnseenScores(ScoreMonitor):
    """Each starts from the global model, adapts if a rule has an `adapt`, and is scored on its test set.

    An aggregator without a global model offers every client's instead, and their scores are averaged.
    """

    _probe: "_Adapting"

    def __init__(self, scorer: Scorer, clients: Sequence[Unseen], confusions: Confusions) -> None:
        super().__init__(_Adapting(scorer, clients), confusions)
        self._clients = clients

    def setup(self, run: Run) -> None:
        probe, plan = self._probe, run.plan
        adapting = list(filter(_adapts, plan.rules))
        probe.adapting = (
            [rule for rule in plan.rules if rule in adapting or overrides(rule, ClientRule, "adapt")]
            if adapting
            else []
        )
        votes = probe.scorer.by_knn(plan.model) and probe.scorer.bank is None
        probe.scorer.check(plan.model)
        for index, (name, adaptation, tested) in enumerate(self._clients):
            who = f"The unseen client {index if name is None else name}"
            if not len(tested):
                raise SetupError(f"{who} has an empty test set. Give it examples, or leave it out.")
            if (adapting or votes) and (adaptation is None or not len(adaptation)):
                use = "as the kNN bank, or give knn_data" if votes else f"for {type(adapting[0]).__name__}"
                raise SetupError(f"{who} has no adaptation set. Give it one {use}.")
            if adapting and (count := _in_common(tested, adaptation)):
                warnings.warn(
                    f"{who} adapts on {count} of its {len(tested)} test examples, which flatters unseen/... "
                    "Keep the two sets apart.",
                    stacklevel=2,
                )
        if not (plan.has_global or adapting or plan.aggregator.per_client):
            kept = named_tensors(plan.model).keys() - plan.initial.keys() - auxiliary_names(plan.model)
            warnings.warn(
                f"Unseen clients are scored with untrained values of {min(kept - plan.frozen)} and whatever else "
                "clients keep to themselves. Under a personal rule, such as FedPer, they would train these first.",
                stacklevel=2,
            )
        super().setup(run)

    def _own_bank(self, index: int, run: Run) -> Any:
        return self._probe.adaptation[index]

    def on_evaluate(self, round: Round) -> None:
        probe, plan = self._probe, round.run.plan
        queries = [(index, None) for index in range(len(self._clients))]
        if plan.aggregator.per_client:
            asked = [
                [answer for _, answer in round.query(probe, range(plan.clients), each)] for each in queries
            ]
        else:
            asked = [[answer] for answer in round.share_out(probe, queries)]
        means: list[Marks] = []
        for index, ((name, *_), answers) in enumerate(zip(self._clients, asked, strict=True)):
            self._heeded(((index if name is None else name, answer) for answer in answers), round.run)
            scores = (
                means_of(answers) if name is None else self._log_mean(round, f"unseen/site/{name}", answers)
            )
            means.append({"scores": scores, "counts": None})
        self._log_mean(round, "unseen", means)
        self._log_spread(round, "unseen", means)
        self._confusions.add("unseen", [answer["counts"] for answers in asked for answer in answers])


def _in_common(data: Any, other: Any) -> int:
    own, others = places([data], [other])
    return int(np.isin(own, others).sum())


def _adapts(rule: ClientRule) -> bool:
    """A rule that has a `personalize` and denies that it `personalizes` only prepares the model for another."""
    return (
        rule.personalizes
        if overrides(rule, ClientRule, "personalize")
        else overrides(rule, ClientRule, "adapt")
    )


class _Adapting(Probe):
    def __init__(self, scorer: Scorer, clients: Sequence[Unseen]) -> None:
        super().__init__(scorer, [Sets([tested]) for *_, tested in clients])
        self.adaptation = [adaptation for _, adaptation, _ in clients]
        self.adapting: list[ClientRule] = []

    def on_query(self, model: LightningModule, visit: Visit) -> Scored:
        visit.data = place(self.adaptation[visit.messages["query"][0]], visit.device)
        for rule in self.adapting:
            rule.adapt(model, visit)
        scored = super().on_query(model, visit)
        if self.adapting and not scored["doubt"]:
            scored["doubt"] = _unsettled(model, visit)
        return scored


def _unsettled(model: LightningModule, visit: Visit) -> str:
    """Names a BatchNorm layer whose private statistics have had too few batches to forget how they began."""
    for path, layer in model.named_modules():
        if isinstance(layer, _BatchNorm) and layer.momentum and f"{path}.running_var" not in visit.weights:
            batches = int(layer.num_batches_tracked or 0)
            if batches and (share := (1 - layer.momentum) ** batches) > _SETTLED:
                return (
                    f"after adapting on {batches} batches, the running statistics of {path} still hold {share:.1%} of "
                    "their initial values, which can bring the score down to chance. Adapt on more batches, through "
                    "more local.epochs or a smaller local.batch_size, or give BatchNorm a higher momentum."
                )
    return ""
