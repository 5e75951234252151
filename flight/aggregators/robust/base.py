"""What the robust rules have in common."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence

from torch import Tensor

from flight.aggregators.checks import check_trained_encoder
from flight.aggregators.robust.order import median
from flight.core import Aggregator, Round, Run, Update, Weights
from flight.errors import SetupError, check_count

logger = logging.getLogger(__name__)


class RobustAggregator(Aggregator):
    """Combines the deltas that arrive, each once, whatever the clients' sizes and the sampler's weights.

    Each update that was excluded as non-finite counts as one of the `f` faults. Buffers stay out of distances
    and become their coordinate median. A round with too few updates leaves the weights as they are.
    """

    expects_faults = True

    def __init__(self, f: int = 1) -> None:
        check_count("aggregator.f", f, least=0)
        self.f = f

    @abstractmethod
    def needs(self, f: int) -> int:
        """Return the fewest updates that a round needs.

        Args:
            f: The number of faulty updates to tolerate among them.
        """

    @abstractmethod
    def combine(self, deltas: Sequence[Tensor], f: int) -> tuple[Tensor, Sequence[int]]:
        """Combine a round's deltas. It is called in each round that has as many as the rule `needs`.

        Args:
            deltas: One flat vector for each client.
            f: The number of them that may be faulty.

        Returns:
            The aggregate, and the positions of the deltas from which it was computed.
        """

    @property
    def fewest_clients(self) -> int:
        return self.needs(self.f)

    def setup(self, run: Run) -> None:
        check_trained_encoder(run.plan)
        if run.plan.clients_per_round < self.fewest_clients:
            cohort = run.plan.clients_per_round
            fitting = [f for f in range(min(self.f, cohort)) if self.needs(f) <= cohort]
            raise SetupError(
                f"{type(self).__name__} with aggregator.f={self.f} needs {self.fewest_clients} clients in a "
                f"round, but clients_per_round={run.plan.clients_per_round}. Raise clients_per_round"
                + (f", or set aggregator.f={fitting[-1]}." if fitting else ".")
            )

    def aggregate(self, updates: Iterator[Update], round: Round) -> Weights | None:
        received = list(updates)
        # An update that merely did not arrive says nothing about who is faulty, so it does not lower f.
        f = max(0, self.f - len(round.rejected))
        if len(received) < self.needs(f):
            logger.warning(
                f"Round {round.number} leaves the weights as they were: {type(self).__name__} needs "
                f"{self.needs(f)} updates from distinct clients and has {len(received)}. "
                "Raise clients_per_round or lower aggregator.f."
            )
            _log(round, [])
            return None
        delta, selected = self.combine([update.delta for update in received], f)
        _log(round, [received[position] for position in sorted(selected)])
        buffers = {
            name: median([update.buffers[name].reshape(-1) for update in received]).view(value.shape)
            for name, value in round.weights.buffers.items()
        }
        return round.weights.step(delta, buffers)

    def on_fit_end(self, run: Run) -> None:
        run.summary["skipped_rounds"] = sum(row.get("robust/skipped", 0) for row in run.rows)


def _log(round: Round, selected: Sequence[Update]) -> None:
    round.log("robust/selected", [update.client for update in selected])
    round.log("robust/selected_count", len(selected))
    round.log("robust/selected_faulty", sum(update.faulty for update in selected))
    round.log("robust/skipped", int(not selected))
