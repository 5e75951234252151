"""Faults in which each client acts alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flight.core import Round, Update
from flight.errors import check_range
from flight.faults.base import Fault


class SignFlip(Fault):
    """A fault in which some clients train honestly and then send their delta reversed.

    Args:
        clients: The number of faulty clients, or a list of their ids. Given a number, the seed alone chooses them, so
            runs that differ in the fault or the aggregator have the same ones.
        scale: They send minus this times their delta.
    """

    def __init__(self, clients: int | Sequence[int] = 1, scale: float = 1.0) -> None:
        super().__init__(clients)
        check_range("byzantine.scale", scale, 0)
        self.scale = scale

    def corrupt(self, update: Update, round: Round) -> Tensor:
        return update.delta * -float(self.scale)


class Gaussian(Fault):
    """A fault in which some clients send normal noise in place of their delta.

    Args:
        clients: The number of faulty clients, or a list of their ids. Given a number, the seed alone chooses them, so
            runs that differ in the fault or the aggregator have the same ones.
        scale: The standard deviation of the noise in each coordinate.
    """

    def __init__(self, clients: int | Sequence[int] = 1, scale: float = 1.0) -> None:
        super().__init__(clients)
        check_range("byzantine.scale", scale, 0)
        self.scale = scale

    def corrupt(self, update: Update, round: Round) -> Tensor:
        noise = round.rng("gaussian fault", update.client).normal(0, self.scale, len(update.delta))
        return torch.from_numpy(noise).to(update.delta.dtype).to(update.delta.device)
