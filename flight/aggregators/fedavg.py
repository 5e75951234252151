"""Federated averaging (McMahan et al., 2017)."""

from collections.abc import Iterator

from flight.aggregators.mean import RunningMean
from flight.core import Aggregator, Round, Update, Weights


class FedAvg(Aggregator):
    """Add the updates under the sampler's weights. An excluded client's weight is spread over the others."""

    def aggregate(self, updates: Iterator[Update], round: Round) -> Weights | None:
        mean = RunningMean.of(updates)
        if not mean.total:
            return None
        return round.weights.step(mean.delta(total=sum(round.cohort.values())), mean.buffers())
