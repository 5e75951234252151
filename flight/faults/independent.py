"""Faults in which each client acts alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flight.core import Round, Update
from flight.errors import check_range
from flight.faults.base import Fault


class SignFlip(Fault):
    """The `clients`, a count or a list of ids, send −`scale` times the delta of their honest training."""

    def __init__(self, clients: int | Sequence[int] = 1, scale: float = 1.0) -> None:
        super().__init__(clients)
        check_range("byzantine.scale", scale, 0)
        self.scale = scale

    def corrupt(self, update: Update, round: Round) -> Tensor:
        return update.delta * -float(self.scale)


class Gaussian(Fault):
    """The `clients`, a count or a list of ids, send normal noise of standard deviation `scale`."""

    def __init__(self, clients: int | Sequence[int] = 1, scale: float = 1.0) -> None:
        super().__init__(clients)
        check_range("byzantine.scale", scale, 0)
        self.scale = scale

    def corrupt(self, update: Update, round: Round) -> Tensor:
        noise = round.rng("gaussian fault", update.client).normal(0, self.scale, len(update.delta))
        return torch.from_numpy(noise).to(update.delta.dtype).to(update.delta.device)
