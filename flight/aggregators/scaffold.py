"""Stochastic controlled averaging (Karimireddy et al., 2020)."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from flight.aggregators.checks import check_trained_encoder
from flight.aggregators.mean import RunningMean
from flight.aggregators.sgd import CountsSteps, reach
from flight.core import Aggregator, ClientRule, LocalTraining, Plan, Round, Run, Update, Visit, Weights
from flight.errors import SetupError, check_flag, check_positive

CONTROL = "scaffold_control"  # c as a message, c_i in a client's state, and the change in c_i as its reply


class Scaffold(Aggregator):
    """SCAFFOLD (Karimireddy et al., 2020), which corrects each client's gradients by how they differ from the mean.

    The server's control c estimates the mean gradient, and each client's c_i its own. A client adds c − c_i to its
    gradients, and must train with SGD. The weights move by `lr` times the plain mean of the accepted deltas, and c
    stays the mean of all clients' c_i. Buffers are averaged as in FedAvg.

    Args:
        lr: The server's learning rate.
        size_weighted: Whether to move the weights by FedAvg's delta and to weight c by the clients' sizes, which
            minimises the loss that is weighted by size.
    """

    needs_whole_deltas = True

    def __init__(self, lr: float = 1.0, size_weighted: bool = False) -> None:
        check_positive("aggregator.lr", lr)
        check_flag("aggregator.size_weighted", size_weighted)
        self.lr = lr
        self.size_weighted = size_weighted

    def rules(self) -> Sequence[ClientRule]:
        return (ScaffoldClient(),)

    def setup(self, run: Run) -> None:
        check_trained_encoder(run.plan)
        self.control = torch.zeros_like(run.weights.flat)
        self._examples = sum(run.plan.sizes)

    def on_round_start(self, round: Round) -> None:
        for client in round.cohort:
            round.send(client, CONTROL, self.control)

    def aggregate(self, updates: Iterator[Update], round: Round) -> Weights | None:
        plan, mean = round.run.plan, RunningMean()
        plain_sum, change = torch.zeros_like(self.control), torch.zeros_like(self.control)
        for update in updates:
            mean.add(update, update.weight)
            plain_sum.add_(update.delta)
            share = plan.sizes[update.client] / self._examples if self.size_weighted else 1 / plan.clients
            change.add_(update.replies[CONTROL], alpha=share)
        if not mean.count:
            return None
        self.control = self.control + change
        delta = mean.delta(sum(round.cohort.values())) if self.size_weighted else plain_sum / mean.count
        return round.weights.step(self.lr * delta, mean.buffers())

    def state_dict(self) -> dict[str, Any]:
        return {"control": self.control}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.control = state["control"]


class ScaffoldClient(CountsSteps):
    """Adds c − c_i to each gradient, and then sets c_i ← c_i − c − Δ / A, where A is the visit's `reach`.

    The paper divides by steps times rate. That is A without momentum, and with momentum it makes c_i explode.
    """

    method = "Scaffold"
    fastest_loop = "graph"
    elementwise = True

    def state_bytes(self, plan: Plan) -> int:
        return plan.initial.flat.nbytes

    def checked_groups(self, optimizers: Iterable[Optimizer], local: LocalTraining) -> list[dict[str, Any]]:
        groups = super().checked_groups(optimizers, local)
        if len({float(group["lr"]) for group in groups}) > 1:
            self.refuse("parameter groups with different learning rates", "Give them the same")
        if any(group["maximize"] for group in groups):
            self.refuse("SGD with maximize", "Minimise the negated loss")
        return groups

    def on_receive(self, model: nn.Module, visit: Visit) -> None:
        corrections = visit.weights.unflatten(visit.messages[CONTROL] - visit.state.get(CONTROL, 0))
        for name, parameter in visit.trained_parameters(model):
            visit.buffer(f"scaffold/{name}", like=parameter).copy_(corrections[name])

    def adjust_gradients(self, model: nn.Module, visit: Visit) -> None:
        for name, parameter in visit.trained_parameters(model):
            assert parameter.grad is not None
            if parameter.grad.is_sparse:
                raise SetupError(
                    f"{name} has a sparse gradient, but Scaffold's correction is dense. "
                    "Build its layer with sparse=False."
                )
            parameter.grad.add_(visit.buffers[f"scaffold/{name}"])

    def on_send(self, model: nn.Module, visit: Visit) -> None:
        control, divisor = visit.messages[CONTROL], reach(visit.rates, self.momentum(visit))
        change = visit.delta(model).div_(-divisor).sub_(control) if divisor else torch.zeros_like(control)
        visit.state[CONTROL] = change + visit.state.get(CONTROL, 0)
        visit.reply(CONTROL, change)
