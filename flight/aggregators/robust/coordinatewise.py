"""The coordinate-wise median and trimmed mean (Yin et al., 2018)."""

from collections.abc import Sequence

from torch import Tensor

from flight.aggregators.robust.base import RobustAggregator
from flight.aggregators.robust.order import median, trimmed_mean


class Median(RobustAggregator):
    """A robust aggregator that takes the median of the clients' deltas in each coordinate (Yin et al., 2018).

    Clients' sizes play no part, and each buffer becomes the clients' median too.

    Args:
        f: The number of faulty updates to tolerate. It only sets the fewest updates that a round needs, 2f + 1.
    """

    def needs(self, f: int) -> int:
        return 2 * f + 1

    def combine(self, deltas: Sequence[Tensor], f: int) -> tuple[Tensor, Sequence[int]]:
        return median(deltas), range(len(deltas))


class TrimmedMean(RobustAggregator):
    """A robust aggregator that averages each coordinate without its extreme values (Yin et al., 2018).

    A round needs 2f + 1 updates. Clients' sizes play no part, and each buffer becomes the clients' median.

    Args:
        f: The number of faulty updates to tolerate. That many lowest and that many highest values are left out.
    """

    def needs(self, f: int) -> int:
        return 2 * f + 1

    def combine(self, deltas: Sequence[Tensor], f: int) -> tuple[Tensor, Sequence[int]]:
        return trimmed_mean(deltas, f), range(len(deltas))
