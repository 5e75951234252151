"""Federated averaging (McMahan et al., 2017)."""

from collections.abc import Iterator

from flight.aggregators.mean import RunningMean
from flight.core import Aggregator, Round, Update, Weights


class FedAvg(Aggregator):
    """Add the updates under the sampler's weights. An excluded client's weight is spread over the others."""

    forms_mean = keeps_privacy = True

    def aggregate(self, updates: Iterator[Update], round: Round) -> Weights | None:
        mean = RunningMean.of(updates)
        delta = mean.step_of(round)
        return None if delta is None else round.weights.step(delta, mean.buffers() if mean.total else None)
