"""Krum and multi-Krum (Blanchard et al., 2017)."""

from collections.abc import Sequence

from torch import Tensor

from flight.aggregators.robust.base import RobustAggregator
from flight.core import Run
from flight.core.columns import Rows, mean_of
from flight.core.distances import squared_distances
from flight.errors import SetupError, check_count


def krum_scores(distances: Tensor, neighbours: int) -> Tensor:
    """Each row's summed distance to its nearest others. Maps (clients, clients) to (clients,)."""
    return distances.sort(dim=1).values[:, 1 : neighbours + 1].sum(dim=1)  # the first is the row's own zero


def multi_krum(updates: Rows, f: int, keep: int) -> tuple[Tensor, list[int]]:
    """The mean of the `keep` finite updates of lowest score, and their rows from best to worst."""
    scores = krum_scores(squared_distances(updates), len(updates) - f - 2)
    selected = scores.argsort(stable=True)[:keep].tolist()
    return mean_of([updates[row] for row in sorted(selected)]), selected


class Krum(RobustAggregator):
    """A robust aggregator that steps with the one update that lies nearest to the others (Blanchard et al., 2017).

    Of n updates it takes that with the least summed squared distance to its n − f − 2 nearest. A round needs 2f + 3
    updates. Clients' sizes play no part, and each buffer becomes the clients' median.

    Args:
        f: The number of faulty updates to tolerate in a round.
    """

    def needs(self, f: int) -> int:
        return 2 * f + 3

    def combine(self, deltas: Sequence[Tensor], f: int) -> tuple[Tensor, Sequence[int]]:
        return multi_krum(deltas, f, keep=1)


class MultiKrum(RobustAggregator):
    """A robust aggregator that averages the updates which `Krum` scores best (Blanchard et al., 2017).

    A round needs 2f + 3 updates. Clients' sizes play no part, and each buffer becomes the clients' median.

    Args:
        f: The number of faulty updates to tolerate in a round.
        keep: The number of updates to average. By default it is all but `f`.
    """

    def __init__(self, f: int = 1, keep: int | None = None) -> None:
        super().__init__(f)
        if keep is not None:
            check_count("aggregator.keep", keep)
        self.keep = keep

    def setup(self, run: Run) -> None:
        if self.keep is not None and self.keep > run.plan.clients_per_round:
            raise SetupError(
                f"aggregator.keep={self.keep} exceeds clients_per_round={run.plan.clients_per_round}. "
                "Lower it, or leave it out to keep all but f."
            )
        super().setup(run)

    def needs(self, f: int) -> int:
        return max(2 * f + 3, self.keep or 0)

    def combine(self, deltas: Sequence[Tensor], f: int) -> tuple[Tensor, Sequence[int]]:
        return multi_krum(deltas, f, self.keep or len(deltas) - f)
