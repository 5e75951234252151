"""Sampling with replacement (Li et al., 2020), the baseline of clustered sampling."""

from collections import Counter

from flight.core import Round
from flight.samplers.population import BySize


class Multinomial(BySize):
    """Draws clients independently and with replacement, with chances in proportion to their sizes (Li et al., 2020).

    Every draw has the same weight. A client that is drawn twice trains once and counts twice.
    """

    def sample(self, round: Round) -> dict[int, float]:
        plan = round.run.plan
        m, population = plan.clients_per_round, self._clients_of(plan)
        round.log("sampling/weight_variance", population.draw_variance / m)
        drawn = population.cumulative_shares.searchsorted(
            round.rng("sample").random(m), side="right"
        ).tolist()
        return {client: count / m for client, count in Counter(drawn).items()}
