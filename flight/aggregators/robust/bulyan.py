"""Bulyan (El Mhamdi, Guerraoui and Rouault, 2018)."""

from collections.abc import Sequence

from torch import Tensor

from flight.aggregators.robust.base import RobustAggregator
from flight.aggregators.robust.krum import krum_scores
from flight.aggregators.robust.order import mean_around_median
from flight.core.columns import Rows
from flight.core.distances import squared_distances
from flight.core.finite import is_finite
from flight.errors import SetupError, check_choice, check_count

VARIANTS = ("paper", "fedml")


def bulyan(updates: Rows, f: int, variant: str = "paper") -> tuple[Tensor, list[int]]:
    """Return Bulyan's aggregate of n updates, of which up to `f` may be faulty.

    It selects n − 2f updates by repeated Krum, where ties go to the lowest row. Then, in each coordinate, it averages
    the n − 4f selected values that are nearest their median.

    Args:
        updates: The deltas, of shape (clients, parameters). At least 4f + 3 are needed. Each row with a NaN or an
            infinity is dropped, and lowers `f` by one.
        f: The number of faulty updates to tolerate.
        variant: "paper", or "fedml" for FedML's version. There distances are not squared, r remaining vectors are
            scored on min(r − 1, r − f) neighbours instead of max(1, r − f − 2), and one value fewer is averaged.

    Returns:
        The aggregate, of shape (parameters,), and the selected rows in the order of their selection.
    """
    check_count("f", f, least=0)
    check_choice("variant", variant, VARIANTS)
    if len({row.shape for row in updates}) != 1 or updates[0].ndim != 1 or not updates[0].is_floating_point():
        raise SetupError("Give Bulyan floating-point updates of shape (clients, parameters).")
    finite = [row for row, update in enumerate(updates) if is_finite(update.detach())]
    f = max(0, f - (len(updates) - len(finite)))
    if len(finite) < 4 * f + 3:
        raise SetupError(
            f"Bulyan with f={f} needs {4 * f + 3} finite updates and has {len(finite)}. Lower f."
        )
    picks = _select(squared_distances([updates[row] for row in finite]), f, variant)
    selected = [finite[pick] for pick in picks]
    count = len(selected) - 2 * f - (variant == "fedml")
    return mean_around_median([updates[row] for row in sorted(selected)], count), selected


def _select(squared: Tensor, f: int, variant: str) -> list[int]:
    distances = squared if variant == "paper" else squared.sqrt()
    left, picks = list(range(len(distances))), []
    while len(left) > 2 * f:
        neighbours = max(1, len(left) - f - 2) if variant == "paper" else len(left) - max(1, f)
        picks.append(left.pop(int(krum_scores(distances[left][:, left], neighbours).argmin())))
    return picks


class Bulyan(RobustAggregator):
    """Bulyan (El Mhamdi et al., 2018), which selects updates by repeated Krum and averages around their median.

    A round needs 4f + 3 updates. Clients' sizes play no part, and each buffer becomes the clients' median.

    Args:
        f: The number of faulty updates to tolerate in a round.
        variant: "paper" or "fedml". `flight.functional.bulyan` says how they differ.
    """

    def __init__(self, f: int = 1, variant: str = "paper") -> None:
        super().__init__(f)
        check_choice("aggregator.variant", variant, VARIANTS)
        self.variant = variant

    def needs(self, f: int) -> int:
        return 4 * f + 3

    def combine(self, deltas: Sequence[Tensor], f: int) -> tuple[Tensor, Sequence[int]]:
        return bulyan(deltas, f, self.variant)
