"""The usual choice of clients."""

from flight.core import Round, Sampler
from flight.errors import check_flag


class Uniform(Sampler):
    """Distinct clients, all equally likely, weighted by their share of the cohort's examples.

    That is biased when sizes differ. With `unbiased`, a weight is the client's share of all examples over its
    chance of being drawn, and a round's weights need not sum to 1.
    """

    def __init__(self, unbiased: bool = False) -> None:
        check_flag("sampler.unbiased", unbiased)
        self.unbiased = unbiased

    def sample(self, round: Round) -> dict[int, float]:
        plan = round.run.plan
        drawn = round.rng("sample").choice(plan.clients, plan.clients_per_round, replace=False).tolist()
        if self.unbiased:
            total = sum(plan.sizes) * plan.clients_per_round / plan.clients
        else:
            total = sum(plan.sizes[client] for client in drawn)
        spare = plan.clients / plan.clients_per_round - 1
        if self.unbiased or not spare or min(plan.sizes) == max(plan.sizes):  # otherwise no closed form
            squares = sum(size**2 for size in plan.sizes) / sum(plan.sizes) ** 2
            round.log("sampling/weight_variance", spare * squares)
        return {client: plan.sizes[client] / total for client in drawn}
