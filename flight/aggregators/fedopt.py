"""Server optimisers, which take the mean delta as a step direction. Buffers are averaged as in FedAvg."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from flight.aggregators.checks import check_trained_encoder
from flight.aggregators.mean import RunningMean
from flight.core import Aggregator, Round, Run, Update, Weights
from flight.errors import check_positive, check_range


class ServerOptimizer(Aggregator):
    """Passes FedAvg's delta through `step`.

    Except under privacy, a round without a weighted update changes nothing, momentum included.
    """

    forms_mean = keeps_privacy = True
    moments: dict[str, Tensor]

    @abstractmethod
    def _initial_moments(self, flat: Tensor) -> dict[str, Tensor]:
        """`moments` before round 1, each like `flat`."""

    @abstractmethod
    def step(self, delta: Tensor) -> Tensor:
        """Update the optimiser's moments. It is called once in each round that has a mean delta.

        Args:
            delta: The clients' mean delta, as a flat vector.

        Returns:
            The vector that is added to the weights.
        """

    def setup(self, run: Run) -> None:
        check_trained_encoder(run.plan)
        self.moments = self._initial_moments(run.weights.flat)

    def aggregate(self, updates: Iterator[Update], round: Round) -> Weights | None:
        mean = RunningMean.of(updates)
        if (delta := mean.step_of(round)) is None:
            return None
        return round.weights.step(self.step(delta), mean.buffers() if mean.total else None)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.moments)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.moments = dict(state)


class FedAvgM(ServerOptimizer):
    """FedAvg with momentum on the server (Hsu et al., 2019).

    With Δ the clients' mean delta, a round sets v ← momentum · v + Δ, and then θ ← θ + lr · v.

    Args:
        lr: The server's learning rate.
        momentum: The share of the velocity v that carries over to the next round. With 0 and `lr=1` this is FedAvg.
    """

    def __init__(self, lr: float = 1.0, momentum: float = 0.9) -> None:
        check_positive("aggregator.lr", lr)
        check_range("aggregator.momentum", momentum, 0, 0.9999)
        self.lr = lr
        self.momentum = momentum

    def _initial_moments(self, flat: Tensor) -> dict[str, Tensor]:
        return {"velocity": torch.zeros_like(flat)}

    def step(self, delta: Tensor) -> Tensor:
        velocity = self.momentum * self.moments["velocity"] + delta
        self.moments = {"velocity": velocity}
        return self.lr * velocity


class FedAdam(ServerOptimizer):
    """Adam on the server (Reddi et al., 2021), with the clients' mean delta in place of a gradient.

    A round sets θ ← θ + lr · m / (√v + tau), where m and v are running means of that delta and of its square. As in
    the paper's algorithm, v starts at tau² and there is no bias correction.

    Args:
        lr: The server's learning rate.
        beta1: The share of m that carries over to the next round.
        beta2: The share of v that carries over to the next round.
        tau: The constant that is added to √v. A smaller one makes the steps more adaptive.
    """

    def __init__(self, lr: float = 0.01, beta1: float = 0.9, beta2: float = 0.99, tau: float = 1e-3) -> None:
        check_positive("aggregator.lr", lr)
        check_range("aggregator.beta1", beta1, 0, 0.9999)
        check_range("aggregator.beta2", beta2, 0, 0.9999)
        check_positive("aggregator.tau", tau)
        self.lr = lr
        self.beta1 = beta1
        self.beta2 = beta2
        self.tau = tau

    def _initial_moments(self, flat: Tensor) -> dict[str, Tensor]:
        return {"first": torch.zeros_like(flat), "second": torch.full_like(flat, self.tau**2)}

    def step(self, delta: Tensor) -> Tensor:
        first = self.moments["first"].lerp(delta, 1 - self.beta1)
        second = self.beta2 * self.moments["second"] + (1 - self.beta2) * delta.square()
        self.moments = {"first": first, "second": second}
        return self.lr * first / (second.sqrt() + self.tau)
