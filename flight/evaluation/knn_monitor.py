"""The kNN score of the encoder, round by round."""

from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor
from torch.utils.data import Subset

from flight.core import Callback, ClientRule, Round, Run, Visit
from flight.core.batches import fetcher, inputs_and_labels
from flight.errors import SetupError, check_choice, check_count, check_positive
from flight.evaluation.features import BATCH, LAYERS, check_encodes, extract
from flight.evaluation.knn import knn_accuracy

SHARE = 8 * BATCH  # rows in one worker's job; fixed, so that no batch depends on the number of workers


class KNNMonitor(Callback):
    """Logs `knn/top1` of labelled `queries` against a labelled `bank`, with the k, temperature and layer used.

    Where clients have models of their own, each is scored and `knn/top1` is their mean. If the two sets are
    the same object, or subsets of one, a query is not its own neighbour.
    """

    def __init__(
        self, bank: Any, queries: Any, *, k: int = 200, temperature: float = 0.1, layer: str = "backbone"
    ) -> None:
        check_count("knn.k", k)
        check_positive("knn.temperature", temperature)
        check_choice("knn.layer", layer, LAYERS)
        self._probe = _Probe(bank, queries, k, temperature, layer)

    def rules(self) -> list[ClientRule]:
        return [self._probe]

    def setup(self, run: Run) -> None:
        check_encodes(run.plan.model, self._probe.layer)
        for name, data in self._probe.sets.items():
            if not len(data) or inputs_and_labels(fetcher(data)(torch.tensor([0])))[1] is None:
                raise SetupError(f"The kNN {name} must hold (input, label) pairs, and at least one.")

    def on_evaluate(self, round: Round) -> None:
        probe, plan = self._probe, round.run.plan
        if plan.personal:
            scores = round.query(probe, range(plan.clients))
            round.log_clients({client: {"knn/top1": score} for client, score in scores})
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
            round.log("knn/top1", probe.score(*joined["queries"], *joined["bank"]))
        round.log("knn/k", min(probe.k, len(probe.sets["bank"]) - (probe.own is not None)))
        round.log("knn/temperature", probe.temperature)
        round.log("knn/layer", probe.layer)


class _Probe(ClientRule):
    def __init__(self, bank: Any, queries: Any, k: int, temperature: float, layer: str) -> None:
        self.sets = {"bank": bank, "queries": queries}
        self.k, self.temperature, self.layer = k, temperature, layer
        self.own = _rows_in_bank(queries, bank)

    def on_query(self, model: LightningModule, visit: Visit) -> Any:
        if visit.client is None:
            name, start = visit.messages["query"]
            return extract(model, self.sets[name], visit.device, self.layer, start, start + SHARE)
        queries, bank = (
            extract(model, self.sets[name], visit.device, self.layer) for name in ("queries", "bank")
        )
        return self.score(*queries, *bank)

    def score(self, queries: Tensor, truth: Any, bank: Tensor, labels: Any) -> float:
        if min(truth.min(), labels.min()) < 0:
            raise SetupError("The kNN data hold unlabelled examples (labels below 0). Leave them out.")
        return knn_accuracy(queries, truth, bank, labels, self.k, self.temperature, self.own)


def _rows_in_bank(queries: Any, bank: Any) -> Tensor | None:
    (source, asked), (bank_source, held) = _origin(queries), _origin(bank)
    if source is not bank_source:
        return None
    rows = torch.full((len(source),), -1)
    rows[held] = torch.arange(len(held))
    return rows[asked] if (rows[asked] >= 0).any() else None


def _origin(data: Any) -> tuple[Any, Tensor]:
    rows = torch.arange(len(data))
    while isinstance(data, Subset):
        data, rows = data.dataset, torch.as_tensor(data.indices, dtype=torch.long)[rows]
    return data, rows
