"""Federated averaging (McMahan et al., 2017)."""

from collections.abc import Iterator

from flight.aggregators.mean import RunningMean
from flight.core import Aggregator, Round, Update, Weights


class FedAvg(Aggregator):
    """Federated averaging (McMahan et al., 2017), which moves the weights by the clients' mean delta.

    Each delta counts by the weight that the sampler gave its client. The weight of a client whose update is missing
    is spread over the others. Buffers, such as BatchNorm's statistics, are averaged likewise.
    """

    forms_mean = keeps_privacy = True

    def aggregate(self, updates: Iterator[Update], round: Round) -> Weights | None:
        mean = RunningMean.of(updates)
        delta = mean.step_of(round)
        return None if delta is None else round.weights.step(delta, mean.buffers() if mean.total else None)
