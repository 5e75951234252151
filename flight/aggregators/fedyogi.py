"""FedYogi (Reddi et al., 2021)."""

from torch import Tensor

from flight.aggregators.fedopt import FedAdam


class FedYogi(FedAdam):
    """FedAdam whose v moves by at most (1 − beta2) Δ² in a round: v ← v − (1 − beta2) Δ² sign(v − Δ²).

    Args:
        lr: The server's learning rate.
        beta1: The decay of m, the mean delta.
        beta2: The closer to 1, the more slowly v changes.
        tau: Is added to √v. v starts at its square.
    """

    def step(self, delta: Tensor) -> Tensor:
        first, squared = self.moments["first"].lerp(delta, 1 - self.beta1), delta.square()
        second = self.moments["second"]
        second = second - (1 - self.beta2) * squared * (second - squared).sign()
        self.moments = {"first": first, "second": second}
        return self.lr * first / (second.sqrt() + self.tau)
