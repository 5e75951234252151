"""The coordinate-wise median and trimmed mean (Yin et al., 2018)."""

from collections.abc import Sequence

from torch import Tensor

from flight.aggregators.robust.base import RobustAggregator
from flight.aggregators.robust.order import median, trimmed_mean


class Median(RobustAggregator):
    """The median of each coordinate. `f` only sets the fewest updates that a round needs, 2f + 1."""

    def needs(self, f: int) -> int:
        return 2 * f + 1

    def combine(self, deltas: Sequence[Tensor], f: int) -> tuple[Tensor, Sequence[int]]:
        return median(deltas), range(len(deltas))


class TrimmedMean(RobustAggregator):
    """The mean of each coordinate without its `f` lowest and `f` highest values. Needs 2f + 1 updates."""

    def needs(self, f: int) -> int:
        return 2 * f + 1

    def combine(self, deltas: Sequence[Tensor], f: int) -> tuple[Tensor, Sequence[int]]:
        return trimmed_mean(deltas, f), range(len(deltas))
