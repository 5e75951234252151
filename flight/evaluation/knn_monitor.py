"""The kNN score of the encoder, round by round."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor

from flight.core import Callback, ClientRule, Round, Run, Visit
from flight.core.batches import fetcher, inputs_and_labels
from flight.data.overlap import places
from flight.errors import SetupError
from flight.evaluation.features import BATCH, check_encodes, extract
from flight.evaluation.knn import Places, Voting, knn_accuracy, outvoted

SHARE = 8 * BATCH  # rows in one worker's job; fixed, so that no batch depends on the number of workers


class KNNSettings(Callback):
    """Says how neighbours vote in every kNN score of a run, an encoder's `val/top1` included."""

    def __init__(self, *, k: int = 200, temperature: float = 0.1, layer: str = "backbone") -> None:
        self._voting = Voting(k, temperature, layer)


class KNNMonitor(KNNSettings):
    """A callback that scores the encoder at each evaluation by its nearest neighbours, as the metric `knn/top1`.

    `Federation(knn_data=...)` adds one with the default settings. If clients have models of their own, each is
    scored, and `knn/top1` is their mean. A query that is itself in the bank is not its own neighbour. An encoder's
    `val/top1` is also a vote of neighbours, and takes these settings too.

    Args:
        bank: A data set of (input, label) pairs, whose features vote.
        queries: A data set of (input, label) pairs to classify.
        k: The number of neighbours that vote, or the bank's size if that is less.
        temperature: Each neighbour votes with the weight exp(cosine similarity / temperature).
        layer: Which features are compared: "backbone" for the output of `encode`, or "projector" for that of
            `project`.
    """

    def __init__(
        self, bank: Any, queries: Any, *, k: int = 200, temperature: float = 0.1, layer: str = "backbone"
    ) -> None:
        super().__init__(k=k, temperature=temperature, layer=layer)
        self._probe = _Probe(bank, queries, self._voting)

    def rules(self) -> list[ClientRule]:
        return [self._probe]

    def setup(self, run: Run) -> None:
        check_encodes(run.plan.model, self._voting.layer)
        for name, data in self._probe.sets.items():
            if not len(data) or inputs_and_labels(fetcher(data)(torch.tensor([0])))[1] is None:
                raise SetupError(f"The kNN {name} must hold (input, label) pairs, and at least one.")
        self._probe.own, self._warned = own_places(**self._probe.sets), False

    def on_evaluate(self, round: Round) -> None:
        probe, plan = self._probe, round.run.plan
        if plan.personal:
            answers = dict(round.query(probe, range(plan.clients)))
            round.log_clients({client: {"knn/top1": score} for client, (score, _) in answers.items()})
            doubt = answers[0][1]
        else:
            shares = [
                (name, start) for name, data in probe.sets.items() for start in range(0, len(data), SHARE)
            ]
            found: dict[str, list[Any]] = {name: [] for name in probe.sets}
            for (name, _), answer in zip(shares, round.share_out(probe, shares), strict=True):
                found[name].append(answer)
            joined = {
                name: [torch.cat(column) for column in zip(*parts, strict=True)]
                for name, parts in found.items()
            }
            score, doubt = probe.score(*joined["queries"], *joined["bank"])
            round.log("knn/top1", score)
        if doubt and not self._warned:
            self._warned = True
            warnings.warn(f"knn/top1: {doubt}", stacklevel=2)
        round.log("knn/k", min(probe.voting.k, len(probe.sets["bank"]) - (probe.own is not None)))
        round.log("knn/temperature", probe.voting.temperature)
        round.log("knn/layer", probe.voting.layer)


class _Probe(ClientRule):
    def __init__(self, bank: Any, queries: Any, voting: Voting) -> None:
        self.sets = {"bank": bank, "queries": queries}
        self.voting = voting
        self.own: Places | None = None

    def on_query(self, model: LightningModule, visit: Visit) -> Any:
        if visit.client is None:
            name, start = visit.messages["query"]
            return extract(model, self.sets[name], visit.device, self.voting.layer, start, start + SHARE)
        queries, bank = (
            extract(model, self.sets[name], visit.device, self.voting.layer) for name in ("queries", "bank")
        )
        return self.score(*queries, *bank)

    def score(self, queries: Tensor, truth: Any, bank: Tensor, labels: Any) -> tuple[float, str | None]:
        if min(truth.min(), labels.min()) < 0:
            raise SetupError("The kNN data hold unlabelled examples (labels below 0). Leave them out.")
        k, temperature = self.voting.k, self.voting.temperature
        return knn_accuracy(queries, truth, bank, labels, k, temperature, self.own), outvoted(
            truth, labels, k
        )


def own_places(queries: Any, bank: Any) -> Places | None:
    """What keeps a query from voting for itself, or None if no query is in the bank."""
    asked, held = places([queries], [bank])
    if not np.isin(asked, held).any():
        return None
    if len(np.unique(held)) == 1:
        raise SetupError(
            "The kNN bank holds nothing but the example that it is to classify. Give a larger one."
        )
    return torch.from_numpy(asked), torch.from_numpy(held)


def voting_of(callbacks: Sequence[Callback]) -> Voting:
    return next((callback._voting for callback in callbacks if isinstance(callback, KNNSettings)), Voting())


def knn_sets(callbacks: Sequence[Callback]) -> dict[str, Any] | None:
    """The "bank" and the "queries" of the monitor among the callbacks."""
    return next((callback._probe.sets for callback in callbacks if isinstance(callback, KNNMonitor)), None)
