"""FedDecorr (Shi et al., 2023)."""

from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor

from flight.core import Plan, Visit
from flight.core.features import FeatureRule
from flight.core.rule import check_single
from flight.errors import SetupError, check_range
from flight.models.losses import off_diagonal_squares, widened


def feddecorr_loss(h: Tensor) -> Tensor:
    """Return FedDecorr's loss, which is about the batch size times the mean squared correlation between features.

    Args:
        h: The features, of shape (batch, width). With one row or one column the loss is 0.
    """
    if h.ndim != 2 or not h.numel():
        raise SetupError(f"feddecorr_loss got the shape {tuple(h.shape)}: give features as (batch, width).")
    h, (batch, width) = widened(h), h.shape
    if 1 in (batch, width):
        return (h - h).sum()
    with torch.autocast(h.device.type, enabled=False):
        x = (h - h.mean(dim=0)) / (h.var(dim=0) + 1e-8).sqrt()
        return off_diagonal_squares(x.T @ x) / (width * (width - 1) * batch)


class FedDecorr(FeatureRule):
    """FedDecorr (Shi et al., 2023), which penalises correlations between the backbone's features.

    Without it, clients with skewed data tend to squeeze the features into a few directions.

    Args:
        weight: The weight in the loss of `feddecorr_loss`, which is averaged over the views.
    """

    fastest_loop = "graph"

    def __init__(self, weight: float = 0.1) -> None:
        check_range("rules.feddecorr.weight", weight, 0)
        self.weight = weight

    def setup(self, plan: Plan) -> None:
        check_single(self, plan, FedDecorr, "one of them")

    def extra_loss(self, model: LightningModule, batch: Any, visit: Visit) -> Tensor | None:
        loss = torch.stack([feddecorr_loss(h) for h in self.features(model, visit)]).mean()
        self.log_term("feddecorr_loss", loss, visit)
        return self.weight * loss if self.weight else None
