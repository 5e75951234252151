"""The baselines without federation."""

from collections.abc import Iterator

from flight.core import Aggregator, Plan, Round, Run, Update, Weights
from flight.core.contracts import traits
from flight.errors import SetupError


class Local(Aggregator):
    """The baseline without federation, in which each client trains alone.

    All clients start from the same weights, nothing is ever exchanged, and each is scored with its own model.
    """

    per_client = True

    def setup(self, run: Run) -> None:
        self._nothing = run.weights.select(())

    def state_bytes(self, plan: Plan) -> int:
        return plan.initial.nbytes

    def weights_for(self, client: int, run: Run) -> Weights:
        return self._nothing

    def aggregate(self, updates: Iterator[Update], round: Round) -> None:
        return None


class Pooled(Local):
    """The baseline without clients: each task's data lie with one model, and nothing is exchanged."""

    def setup(self, run: Run) -> None:
        plan = run.plan
        tasks = {traits(plan.new_model(client)).task_name for client in range(plan.clients)}
        if len(tasks) < plan.clients:
            raise SetupError(
                "aggregator=pooled joins the clients of each task under model=multitask or model=text. "
                "With any other model, pool the data with clients=1 partition=iid aggregator=fedavg."
            )
        super().setup(run)
