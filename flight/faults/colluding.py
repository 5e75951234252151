"""Faults in which clients know the round's honest updates and all send the same delta."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import NormalDist

import torch
from torch import Tensor

from flight.core import Round, Run, Update
from flight.core.columns import Rows, mean_of, reduce_columns
from flight.core.finite import is_finite
from flight.errors import SetupError, check_range
from flight.faults.base import Fault


class Colluding(Fault, ABC):
    """Holds a round's updates until all are in. Without a finite honest one, faulty clients send zero."""

    keeps_privacy = False

    @abstractmethod
    def forge(self, honest: Rows) -> Tensor:
        """Return the delta that all faulty clients send. It is called once a round's updates are all in.

        Args:
            honest: The finite deltas of the honest clients, of shape (clients, parameters).
        """

    def transform_updates(self, updates: Iterator[Update], round: Round) -> Iterator[Update]:
        if self.faulty.isdisjoint(round.present):
            yield from updates
            return
        held = list(updates)
        faulty = self.faulty.union(round.faulty)
        honest = [update.delta for update in held if update.client not in faulty and is_finite(update.delta)]
        forged = self.forge(honest) if honest else None
        for update in held:
            if update.client in self.faulty:
                delta = torch.zeros_like(update.delta) if forged is None else forged.clone()
                update = replace(update, delta=delta, faulty=True)
            yield update


class ALIE(Colluding):
    """A Little Is Enough (Baruch et al., 2019): faulty clients send the honest mean, shifted by a few deviations.

    They see the round's honest updates, and all send the same delta.

    Args:
        clients: The number of faulty clients, or a list of their ids. Given a number, the seed alone chooses them, so
            runs that differ in the fault or the aggregator have the same ones.
        scale: The paper's z, which is the number of standard deviations that is subtracted from each coordinate's
            mean. "auto" derives it by the paper's rule, once, from `clients_per_round` and the number of faulty
            clients expected among them.
    """

    def __init__(self, clients: int | Sequence[int] = 1, scale: float | str = 1.5) -> None:
        super().__init__(clients)
        if isinstance(scale, str) and scale != "auto":
            raise SetupError(f"byzantine.scale={scale!r}: use a number of 0 or more, or auto.")
        if scale != "auto":
            check_range("byzantine.scale", scale, 0)
        self.scale = scale
        self.z = 0.0 if isinstance(scale, str) else scale

    def setup(self, run: Run) -> None:
        super().setup(run)
        if self.scale == "auto" and self.faulty:
            n = run.plan.clients_per_round
            self.z = _largest_hidden_shift(n, max(1, round(len(self.faulty) * n / run.plan.clients)))

    def forge(self, honest: Rows) -> Tensor:
        if len(honest) == 1:
            return honest[0]

        def shifted(block: Tensor) -> Tensor:
            wide = block.double()
            mean = wide.mean(dim=0)
            # Several times faster than `std` along this dimension.
            return mean - self.z * ((wide - mean).square_().sum(dim=0) / (len(wide) - 1)).sqrt()

        return reduce_columns(honest, shifted)


class IPM(Colluding):
    """Inner-product manipulation (Xie et al., 2019): faulty clients send a negative multiple of the honest mean.

    They see the round's honest updates, and all send the same delta.

    Args:
        clients: The number of faulty clients, or a list of their ids. Given a number, the seed alone chooses them, so
            runs that differ in the fault or the aggregator have the same ones.
        scale: They send minus this times the honest mean. With b faulty clients among n, a scale above (n − b) / b
            reverses the mean of all.
    """

    def __init__(self, clients: int | Sequence[int] = 1, scale: float = 2.0) -> None:
        super().__init__(clients)
        check_range("byzantine.scale", scale, 0)
        self.scale = scale

    def forge(self, honest: Rows) -> Tensor:
        return mean_of(honest) * -float(self.scale)


def _largest_hidden_shift(n: int, faulty: int) -> float:
    honest, supporters = n - faulty, n // 2 + 1 - faulty
    if not 0 < supporters < honest:
        raise SetupError(
            f"byzantine.scale=auto has no value for {faulty} faulty among {n} clients in a round: it needs "
            "three clients or more, at most half of them faulty. Give a number, or lower byzantine.clients."
        )
    return NormalDist().inv_cdf((honest - supporters) / honest)
