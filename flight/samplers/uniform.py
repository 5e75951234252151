"""The usual choice of clients."""

import numpy as np

from flight.core import Round
from flight.errors import check_flag
from flight.samplers.population import BySize


class Uniform(BySize):
    """Draws distinct clients, all equally likely, and weights them by size. It is the default sampler.

    Args:
        unbiased: If false, a client's weight is its share of the examples of the round's clients, which is usual, but
            biased when sizes differ. If true, it is its share of all examples divided by its chance of being drawn,
            and the weights need not sum to 1.
    """

    def __init__(self, unbiased: bool = False) -> None:
        check_flag("sampler.unbiased", unbiased)
        self.unbiased = unbiased

    @property
    def skips_busy_clients(self) -> bool:  # type: ignore[override]
        return not self.unbiased  # whose weights assume that all clients can be drawn

    def sample(self, round: Round) -> dict[int, float]:
        plan = round.run.plan
        population, busy = self._clients_of(plan), np.array(sorted(plan.aggregator.busy_clients()), dtype=int)
        places = round.rng("sample").choice(
            plan.clients - len(busy), plan.clients_per_round - len(busy), replace=False
        )
        # From a place among the idle clients to an id, without listing them.
        drawn = (places + np.searchsorted(busy - np.arange(len(busy)), places, side="right")).tolist()
        if self.unbiased:
            total = population.examples * plan.clients_per_round / plan.clients
        else:
            total = sum(plan.sizes[client] for client in drawn)
        spare = plan.clients / plan.clients_per_round - 1
        has_closed_form = self.unbiased or not spare or population.all_equal
        if has_closed_form and not plan.aggregator.asynchronous:
            round.log("sampling/weight_variance", spare * population.concentration)
        return {client: plan.sizes[client] / total for client in drawn}
