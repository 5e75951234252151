"""FedProx (Li et al., 2020)."""

from collections.abc import Sequence

from torch import nn

from flight.aggregators.fedavg import FedAvg
from flight.core import ClientRule, Plan, Visit
from flight.core.proximal import Pull
from flight.core.rule import check_single
from flight.errors import check_range


class FedProx(FedAvg):
    """FedAvg whose clients are pulled towards the weights that they were sent (Li et al., 2020).

    Each client adds (mu / 2) ‖θ − θ_sent‖² to its loss.

    Args:
        mu: The strength of the pull. With 0 this is FedAvg.
    """

    def __init__(self, mu: float = 0.01) -> None:
        check_range("aggregator.mu", mu, 0)
        self.mu = mu

    def rules(self) -> Sequence[ClientRule]:
        return (FedProxClient(self.mu),)


class FedProxClient(ClientRule):
    """FedProx's pull towards the weights that were sent, as a client rule that works with any aggregator.

    Args:
        mu: The strength of the pull. The client adds (mu / 2) ‖θ − θ_sent‖² to its loss.
    """

    fastest_loop = "graph"
    elementwise = True

    def __init__(self, mu: float) -> None:
        check_range("mu", mu, 0)
        self.mu = mu

    def setup(self, plan: Plan) -> None:
        check_single(self, plan, FedProxClient, "aggregator=fedprox or rules=[fedprox]")

    def on_receive(self, model: nn.Module, visit: Visit) -> None:
        # Anchor on what the server sent: another rule may have changed the starting point.
        visit.scratch["fedprox"] = Pull("fedprox", self.mu, visit.weights.flat, model, visit)

    def adjust_gradients(self, model: nn.Module, visit: Visit) -> None:
        if self.mu:  # even a zero gradient would expose an unused parameter to weight decay
            visit.scratch["fedprox"].add_to_gradients(model, visit)

    def on_send(self, model: nn.Module, visit: Visit) -> None:
        delta = visit.delta(model)
        visit.log("train/penalty", self.mu / 2 * delta.dot(delta))
