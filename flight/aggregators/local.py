"""The baseline without federation."""

from collections.abc import Iterator

from flight.core import Aggregator, Plan, Round, Run, Update, Weights


class Local(Aggregator):
    """Stand-alone clients: all start from the same weights, and nothing is ever exchanged."""

    per_client = True

    def setup(self, run: Run) -> None:
        self._nothing = run.weights.select(())

    def state_bytes(self, plan: Plan) -> int:
        return plan.initial.nbytes

    def weights_for(self, client: int, run: Run) -> Weights:
        return self._nothing

    def aggregate(self, updates: Iterator[Update], round: Round) -> None:
        return None
