"""Facts about all clients' sizes, worked out once so that no round has to go over them."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from flight.core import Plan, Sampler


class Population:
    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes, self.examples = sizes, sum(sizes)

    @cached_property
    def all_equal(self) -> bool:
        return min(self.sizes) == max(self.sizes)

    @cached_property
    def concentration(self) -> float:
        """The sum of the squares of the clients' shares."""
        return sum(size**2 for size in self.sizes) / self.examples**2

    @cached_property
    def draw_variance(self) -> float:
        """Of one draw by size, summed over the clients."""
        shares = np.array(self.sizes) / self.examples
        return float((shares * (1 - shares)).sum())

    @cached_property
    def cumulative_shares(self) -> np.ndarray:
        sums = (np.array(self.sizes) / self.examples).cumsum()
        return sums / sums[-1]


class BySize(Sampler):
    """A sampler that knows its population, even if another one calls it and never sets it up."""

    _population = Population(())

    def _clients_of(self, plan: Plan) -> Population:
        if self._population.sizes is not plan.sizes:
            self._population = Population(plan.sizes)
        return self._population
