"""Independent draws, which privacy's accounting assumes."""

from flight.core import Round
from flight.errors import check_flag
from flight.samplers.population import BySize


class Poisson(BySize):
    """Lets each client take part independently of the others, as differential privacy assumes.

    The chance is `clients_per_round` over the number of clients, so rounds differ in size and one may be empty.

    Args:
        unbiased: If false, a client's weight is its share of the examples of the round's clients. If true, it is its
            share of all examples divided by its chance of being drawn, and the weights need not sum to 1.
    """

    may_be_empty = True

    def __init__(self, unbiased: bool = False) -> None:
        check_flag("sampler.unbiased", unbiased)
        self.unbiased = unbiased

    def sample(self, round: Round) -> dict[int, float]:
        plan, generator = round.run.plan, round.rng("sample")
        rate = plan.clients_per_round / plan.clients
        # The same distribution as a coin for each client, at a cost that does not grow with their number.
        drawn = generator.choice(plan.clients, generator.binomial(plan.clients, rate), replace=False).tolist()
        if self.unbiased:
            population = self._clients_of(plan)
            total = rate * population.examples
            round.log("sampling/weight_variance", (1 / rate - 1) * population.concentration)
        else:
            total = sum(plan.sizes[client] for client in drawn)
        return {client: plan.sizes[client] / total for client in drawn}
