"""Sampling with replacement (Li et al., 2020), the baseline of clustered sampling."""

from collections import Counter

import numpy as np

from flight.core import Round, Sampler


class Multinomial(Sampler):
    """Independent draws, each in proportion to the clients' sizes. Every draw has the same weight.

    A client that is drawn twice trains once and counts twice.
    """

    def sample(self, round: Round) -> dict[int, float]:
        plan = round.run.plan
        m, shares = plan.clients_per_round, np.array(plan.sizes) / sum(plan.sizes)
        round.log("sampling/weight_variance", (shares * (1 - shares)).sum() / m)
        drawn = round.rng("sample").choice(plan.clients, m, p=shares).tolist()
        return {client: count / m for client, count in Counter(drawn).items()}
