"""What every round logs: who took part, what they reported, and the traffic."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from flight.core import Callback, Round, Run, Update
from flight.core.contracts import HasLabels, offers


class Accounts(Callback):
    def setup(self, run: Run) -> None:
        self._classes: dict[int, frozenset[int]] = {}

    def on_fit_start(self, run: Run) -> None:
        run.summary.update(device=str(run.device), loop=run.plan.local.loop)

    def on_round_start(self, round: Round) -> None:
        self._reported: dict[int, dict[str, float]] = {}
        round.log("sampling/clients", list(round.cohort))
        round.log("sampling/weights", list(round.cohort.values()))
        round.log("sampling/distinct", len(round.cohort))
        for client in [client for client in round.cohort if client not in self._classes]:
            labels = _labels(round.run.plan.data[client])
            self._classes[client] = frozenset(() if labels is None else labels.unique().tolist()) - {-1}
        if classes := frozenset().union(*(self._classes[client] for client in round.cohort)):
            round.log("sampling/classes", len(classes))

    def on_update(self, update: Update, round: Round) -> None:
        self._reported[update.client] = dict(update.metrics)
        if len(update.delta):
            norm = float(update.delta.dot(update.delta)) ** 0.5 if update.norm is None else update.norm
            self._reported[update.client]["update/norm"] = norm

    def on_evaluate(self, round: Round) -> None:
        if not round.number:
            round.log("bytes/total", 0)

    def on_round_end(self, round: Round) -> None:
        if rates := [metrics.pop("train/lr") for metrics in self._reported.values() if "train/lr" in metrics]:
            round.log("train/lr", rates[0] if len(set(rates)) == 1 else sum(rates) / len(rates))
        round.log_clients(self._reported)
        round.log("bytes/down", round.bytes_down)
        round.log("bytes/up", round.bytes_up)
        round.log("bytes/total", round.run.rows[-1]["bytes/total"] + round.bytes_down + round.bytes_up)


def _labels(data: Any) -> Tensor | None:
    """A data set's class labels, if they can be had without reading its examples."""
    if isinstance(data, Subset):
        labels = _labels(data.dataset)
        return None if labels is None else labels[torch.as_tensor(data.indices, dtype=torch.long)]
    own = data.labels if offers(data, HasLabels) else None
    labels = data.tensors[-1] if isinstance(data, TensorDataset) else own
    fits = isinstance(labels, Tensor) and labels.shape == (len(data),) and not labels.is_floating_point()
    return labels if fits else None
