"""Normalised averaging (Wang et al., 2020)."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import repeat

from torch import nn

from flight.aggregators.checks import check_trained_encoder
from flight.aggregators.mean import RunningMean
from flight.aggregators.sgd import CountsSteps, reach
from flight.core import Aggregator, ClientRule, Round, Run, Update, Visit, Weights
from flight.errors import check_count, check_range

STEPS = "fednova_steps"  # a client's reply


def fednova_steps(steps: int, momentum: float = 0.0) -> float:
    """Return FedNova's effective number of steps, which is how many without momentum would go as far.

    It is the sum of (1 − momentum^k) / (1 − momentum) over k from 1 to `steps`.

    Args:
        steps: The number of optimiser steps that were taken.
        momentum: The momentum of SGD in those steps.
    """
    check_count("steps", steps, 0)
    check_range("momentum", momentum, 0, 1)
    return reach(repeat(1.0, steps), float(momentum))


class FedNova(Aggregator):
    """Normalised averaging (Wang et al., 2020), in which clients that take more steps do not count for more.

    With a_i a client's `fednova_steps` and w_i its share of the weight, the server's step is (Σ w_i a_i) Σ w_i Δ_i /
    a_i. Clients must train with SGD. Buffers are averaged as in FedAvg.
    """

    def rules(self) -> Sequence[ClientRule]:
        return (FedNovaClient(),)

    def setup(self, run: Run) -> None:
        check_trained_encoder(run.plan)

    def aggregate(self, updates: Iterator[Update], round: Round) -> Weights | None:
        mean, unit, effective = RunningMean(), 0.0, 0.0
        for update in updates:
            # In units of the first client's steps, so that equal steps give FedAvg's very bits.
            unit = unit or update.replies[STEPS]
            steps = update.replies[STEPS] / (unit or 1)
            # If the loss scaler skipped every step, there is no direction to take.
            mean.add(replace(update, delta=update.delta / (steps or float("inf"))), update.weight)
            effective += update.weight * steps
        if not mean.total:
            return None
        total = effective / mean.total * sum(round.cohort.values())
        return round.weights.step(mean.delta(total), mean.buffers())


class FedNovaClient(CountsSteps):
    method = "FedNova"
    fastest_loop = "graph"

    def on_send(self, model: nn.Module, visit: Visit) -> None:
        visit.reply(STEPS, fednova_steps(len(visit.rates), self.momentum(visit)))
