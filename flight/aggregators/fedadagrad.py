"""FedAdagrad (Reddi et al., 2021)."""

import torch
from torch import Tensor

from flight.aggregators.fedopt import ServerOptimizer
from flight.errors import check_positive, check_range


class FedAdagrad(ServerOptimizer):
    """Adagrad on the server (Reddi et al., 2021), with the clients' mean delta in place of a gradient.

    With Δ that delta and m its running mean, a round sets v ← v + Δ², and then θ ← θ + lr · m / (√v + tau).

    Args:
        lr: The server's learning rate.
        beta1: The share of m that carries over to the next round. With 0, m is the round's own delta.
        tau: The constant that is added to √v, which starts at this value. A smaller one makes the steps more
            adaptive.
    """

    def __init__(self, lr: float = 0.1, beta1: float = 0.0, tau: float = 1e-3) -> None:
        check_positive("aggregator.lr", lr)
        check_range("aggregator.beta1", beta1, 0, 0.9999)
        check_positive("aggregator.tau", tau)
        self.lr = lr
        self.beta1 = beta1
        self.tau = tau

    def _initial_moments(self, flat: Tensor) -> dict[str, Tensor]:
        return {"first": torch.zeros_like(flat), "second": torch.full_like(flat, self.tau**2)}

    def step(self, delta: Tensor) -> Tensor:
        first = self.moments["first"].lerp(delta, 1 - self.beta1)
        second = self.moments["second"] + delta.square()
        self.moments = {"first": first, "second": second}
        return self.lr * first / (second.sqrt() + self.tau)
