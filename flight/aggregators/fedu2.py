"""FedU2 (Liao et al., 2024), as in the authors' code, which has neither the paper's transport nor its solver."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from torch import Tensor

from flight.aggregators.checks import check_trained_encoder
from flight.aggregators.mean import RunningMean
from flight.core import Aggregator, ClientRule, Plan, Round, Run, Update, Visit, Weights
from flight.core.columns import Rows, column_blocks, reduce_columns
from flight.core.features import FeatureRule
from flight.core.rule import check_single
from flight.errors import SetupError, check_count, check_positive, check_range
from flight.models.embeddings import matrices, unit
from flight.models.losses import widened


def fedu2_loss(z: Tensor, anchors: Tensor, samples: Tensor, directions: Tensor) -> Tensor:
    """Return FedU2's regulariser, which measures how far embeddings are from being spread evenly over the sphere.

    It is their sliced distance from random points, summed over tangent planes and divided by 6.

    Args:
        z: The embeddings, of shape (batch, width).
        anchors: Standard normal draws of shape (anchors, width). Once normalised, they are where the planes touch the
            sphere.
        samples: Standard normal draws in the shape of `z`, which give the random points.
        directions: Standard normal draws of shape (anchors, slices, width), onto which each plane is projected.
    """
    z, anchors, samples, directions = matrices("fedu2_loss", "BD AD BD APD", z, anchors, samples, directions)
    with torch.autocast(z.device.type, enabled=False):
        own, wanted = (_slices(unit(rows), unit(anchors), directions) for rows in (z, samples))
        return (own - wanted).square().mean(dim=(1, 2)).sum() / 6


def _slices(rows: Tensor, anchors: Tensor, directions: Tensor) -> Tensor:
    """Each row's logarithmic map at each anchor, along each direction and sorted: (anchors, slices, batch)."""
    least = 1e-7 if rows.dtype == torch.float64 else 1e-4
    cosines = (anchors @ rows.T)[:, None]
    tangents = directions @ rows.T - (directions @ anchors[:, :, None]) * cosines
    lengths = (rows.square().sum(dim=1) - cosines.square()).clamp(min=least**2).sqrt()
    return (tangents * (cosines.clamp(least - 1, 1 - least).acos() / lengths)).sort(dim=2).values


def fedu2_step(deltas: Rows, server_lr: float = 8.0) -> Tensor:
    """Return FedU2's server step, which points in the direction on which the clients agree most.

    It is 2 `server_lr` v, where v is the shortest vector in the convex hull of the deltas' directions.

    Args:
        deltas: The clients' deltas, of shape (clients, parameters). Their lengths play no part, and rows of zeros are
            passed over.
        server_lr: The server's learning rate.
    """
    check_positive("server_lr", server_lr)
    rows = [widened(row) for row in deltas] if getattr(deltas, "ndim", 2) == 2 else []
    if len({row.shape for row in rows}) != 1 or rows[0].ndim != 1:
        raise SetupError("fedu2_step needs deltas as (clients, parameters), from at least one client.")
    gram = torch.zeros(len(rows), len(rows), dtype=torch.float64)
    for block in map(Tensor.double, column_blocks(rows)):
        gram += (block @ block.T).cpu()
    if not gram.isfinite().all():
        raise SetupError("fedu2_step got NaN or infinity among the deltas: leave those clients out.")
    factors, moved = gram.new_zeros(len(rows)), gram.diagonal() > 0
    if moved.any():
        norms = gram.diagonal()[moved].sqrt()
        factors[moved] = 2 * server_lr * _nearest_mix(gram[moved][:, moved] / norms.outer(norms)) / norms
    return reduce_columns(rows, lambda block: factors.to(block.device) @ block.double())


def _nearest_mix(gram: Tensor) -> Tensor:
    """The shares w that minimise w·Gw. They are in proportion to the u ≥ 0 that minimise u·Gu + (Σu − 1)²."""
    from scipy.optimize import nnls  # which is slow to import

    values, vectors = torch.linalg.eigh(gram)
    system = np.vstack([(vectors * values.clamp(min=0).sqrt()).T.numpy(), np.ones(len(gram))])
    shares, _ = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(system))
    return torch.from_numpy(shares / shares.sum())


class FedU2(Aggregator):
    """FedU2 (Liao et al., 2024), whose server steps in the direction on which the clients agree most.

    Clients' sizes play no part in the step, and buffers are averaged. Clients train with the term of `FedU2Client`.

    Args:
        server_lr: The server's learning rate. The step is up to twice this long, however short the deltas are. The
            default suits ResNet-18.
        weight: The weight of the clients' term in their loss. With 0 there is none, and the model need not be an
            encoder.
        slices: The number of random directions at each anchor of that term.
    """

    def __init__(self, server_lr: float = 8.0, weight: float = 0.01, slices: int = 6) -> None:
        check_positive("aggregator.server_lr", server_lr)
        _check_term("aggregator", weight, slices)
        self.server_lr, self.weight, self.slices = server_lr, weight, slices

    def rules(self) -> Sequence[ClientRule]:
        return (FedU2Client(self.weight, self.slices),) if self.weight else ()

    def setup(self, run: Run) -> None:
        check_trained_encoder(run.plan)

    def aggregate(self, updates: Iterator[Update], round: Round) -> Weights | None:
        mean = RunningMean.of(received := list(updates))
        if not mean.total:
            return None
        step = fedu2_step([update.delta for update in received], self.server_lr)
        round.log("fedu2/step_norm", step.norm().item())
        round.log("fedu2/mean_delta_norm", mean.delta().norm().item())
        return round.weights.step(step, mean.buffers())


class FedU2Client(FeatureRule):
    """FedU2's regulariser, which spreads embeddings over the sphere, as a client rule for any aggregator.

    It adds `fedu2_loss` of each view's projections, with fresh draws and as many anchors as the batch has rows.

    Args:
        weight: The weight of the term in the loss. The term is summed over the views, and grows with the batch.
        slices: The number of random directions at each anchor.
    """

    fastest_loop = "graph"
    reads_projections = True

    def __init__(self, weight: float = 0.01, slices: int = 6) -> None:
        _check_term("rules.fedu2", weight, slices)
        self.weight, self.slices = weight, slices

    def setup(self, plan: Plan) -> None:
        check_single(self, plan, FedU2Client, "aggregator=fedu2 or rules=[fedu2]")

    def extra_loss(self, model: LightningModule, batch: Any, visit: Visit) -> Tensor | None:
        terms = []
        for z in map(widened, self.projections(model, visit)):
            draws = torch.randn(len(z), 2 + self.slices, z.shape[1], dtype=z.dtype, device=z.device)
            terms.append(fedu2_loss(z, draws[:, 0], draws[:, 1], draws[:, 2:]))
        self.log_term("fedu2_loss", loss := torch.stack(terms).sum(), visit)
        return self.weight * loss if self.weight else None


def _check_term(section: str, weight: float, slices: int) -> None:
    check_range(f"{section}.weight", weight, 0)
    check_count(f"{section}.slices", slices)
    check_range(f"{section}.slices", slices, 1, 4096)
