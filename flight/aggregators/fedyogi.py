"""FedYogi (Reddi et al., 2021)."""

from torch import Tensor

from flight.aggregators.fedopt import FedAdam


class FedYogi(FedAdam):
    """Yogi on the server (Reddi et al., 2021), which is FedAdam with a second moment that changes more gently.

    With Δ the clients' mean delta, a round sets v ← v − (1 − beta2) Δ² sign(v − Δ²).

    Args:
        lr: The server's learning rate.
        beta1: The share of m, the running mean of Δ, that carries over to the next round.
        beta2: The closer this is to 1, the more slowly v changes.
        tau: The constant that is added to √v, which starts at this value. A smaller one makes the steps more
            adaptive.
    """

    def step(self, delta: Tensor) -> Tensor:
        first, squared = self.moments["first"].lerp(delta, 1 - self.beta1), delta.square()
        second = self.moments["second"]
        second = second - (1 - self.beta2) * squared * (second - squared).sign()
        self.moments = {"first": first, "second": second}
        return self.lr * first / (second.sqrt() + self.tau)
