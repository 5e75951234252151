"""Soft separation and distillation (Fang et al., 2025), as in the authors' code."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from flight.core import ClientRule, Plan, Visit, seeding
from flight.errors import SetupError, check_positive, check_range
from flight.models.base import Augmentation, MakeOptimizer, SelfSupervised
from flight.models.embeddings import divergence, matrices, unit
from flight.models.heads import Encoder, head_sizes, mlp_head, width_of


def align_uniform_loss(z1: Tensor, z2: Tensor, uniformity: float = 1.0) -> Tensor:
    """Draws an image's views together on the sphere, and spreads each view's rows over it (Wang and Isola, 2020).

    Args:
        z1: One view's embeddings (batch, width), at least two rows.
        z2: The other view's.
        uniformity: The weight of the spreading term.
    """
    check_range("uniformity", uniformity, 0)
    a, b = map(unit, matrices("align_uniform_loss", "BD BD", z1, z2))
    if len(a) < 2:
        raise SetupError("align_uniform_loss got one row, which has no pair: give a batch of 2 or more.")
    with torch.autocast(a.device.type, enabled=False):
        return (a - b).square().sum(dim=1).mean() + uniformity * (_crowding(a) + _crowding(b)) / 2


def _crowding(z: Tensor) -> Tensor:
    """The log of the pairs' mean exp(−2 distance²). It takes no root, whose gradient equal rows would ruin."""
    squares, itself = z.square().sum(dim=1), torch.eye(len(z), dtype=torch.bool, device=z.device)
    exponents = -2 * (squares[:, None] + squares - 2 * z @ z.T)
    return exponents.masked_fill(itself, -torch.inf).logsumexp(dim=(0, 1)) - math.log(len(z) * (len(z) - 1))


def ssd_separation_loss(z: Tensor, directions: Tensor, scale: float = 10.0) -> Tensor:
    """The Frobenius distance of the unit rows from themselves stretched along some directions, over the batch size.

    Args:
        z: Embeddings (batch, width).
        directions: Orthonormal columns (width, any number).
        scale: The factor of the stretch. The stretched rows are normalised, and pass no gradient.
    """
    check_positive("scale", scale)
    z, directions = matrices("ssd_separation_loss", "BD DM", z, directions)
    with torch.autocast(z.device.type, enabled=False):
        z = unit(z)
        stretched = unit(z + (scale - 1) * (z @ directions @ directions.T)).detach()
        return torch.linalg.vector_norm(z - stretched) / len(z)


def ssd_distillation_loss(h: Tensor, z: Tensor, temperature: float = 0.5) -> Tensor:
    """KL(softmax(z / T) ‖ softmax(h / T)), with gradients to both.

    Args:
        h: The backbone's features (batch, width).
        z: The projector's output, of the same shape.
        temperature: T.
    """
    check_positive("temperature", temperature)
    h, z = matrices("ssd_distillation_loss", "BD BD", h, z)
    with torch.autocast(z.device.type, enabled=False):
        return divergence((z / temperature).log_softmax(dim=1), (h / temperature).log_softmax(dim=1))


class SSD(SelfSupervised):
    """Alignment and uniformity, with each client leaning towards directions of its own.

    A lone client, or a plain Trainer, owns all directions, so there the separation is zero.

    Args:
        backbone: The network that gives the features.
        augment: Makes a view of a batch.
        optimizer: Builds the optimiser from the parameters.
        hidden: The projector's hidden width. By default it follows the backbone.
        out: Its output width, which must be the backbone's.
        uniformity: See `align_uniform_loss`.
        separation: The weight of `ssd_separation_loss`, averaged over the views.
        scale: That loss's stretch.
        distillation: The weight of `ssd_distillation_loss`, averaged over the views.
        distillation_temperature: That loss's temperature.
    """

    fastest_loop = "graph"
    directions: Tensor | None = None  # during a visit, the client's

    def __init__(
        self,
        backbone: nn.Module,
        *,
        augment: Augmentation | None = None,
        optimizer: MakeOptimizer | None = None,
        hidden: int | None = None,
        out: int | None = None,
        uniformity: float = 1.0,
        separation: float = 1.0,
        scale: float = 10.0,
        distillation: float = 0.1,
        distillation_temperature: float = 0.5,
    ) -> None:
        check_range("model.uniformity", uniformity, 0)
        check_range("model.separation", separation, 0)
        check_positive("model.scale", scale)
        check_range("model.distillation", distillation, 0)
        check_positive("model.distillation_temperature", distillation_temperature)
        width = width_of(backbone)
        if out not in (None, width):
            raise SetupError(
                f"model.out={out}, but SSD compares the projector's output with the backbone's {width} features. "
                "Set model.out=null."
            )
        hidden, self.out = head_sizes(backbone, hidden, width, published=(2048, width))
        super().__init__(Encoder(backbone, mlp_head(width, hidden, width)), augment, optimizer)
        self.uniformity, self.separation, self.scale = uniformity, separation, scale
        self.distillation, self.distillation_temperature = distillation, distillation_temperature

    def client_rules(self) -> list[ClientRule]:
        return [OwnDirections(self.out)] if self.separation else []

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        h1, h2 = self.encoder.backbone(x1), self.encoder.backbone(x2)
        z1, z2 = self.encoder.projector(h1), self.encoder.projector(h2)
        loss = align_uniform_loss(z1, z2, self.uniformity)
        for h, z in ((h1, z1), (h2, z2)):
            loss = loss + self.distillation / 2 * ssd_distillation_loss(h, z, self.distillation_temperature)
            if self.directions is not None:
                loss = loss + self.separation / 2 * ssd_separation_loss(z, self.directions, self.scale)
        return loss


class OwnDirections(ClientRule):
    """Gives client k the k-th block of columns of one orthogonal matrix, which follows from the seed."""

    fastest_loop = "graph"

    def __init__(self, width: int) -> None:
        self.width = width

    def setup(self, plan: Plan) -> None:
        if plan.clients > self.width:
            raise SetupError(
                f"SSD gives each of the {plan.clients} clients directions of its own, and the backbone's features "
                f"have only {self.width}. Use fewer clients or a wider backbone, or set model.separation=0."
            )
        draws = seeding.rng(plan.seed, "ssd directions").standard_normal((self.width, self.width))
        columns = torch.linalg.qr(torch.from_numpy(draws)).Q.float()
        self._blocks = columns.split(self.width // plan.clients, dim=1)

    def on_receive(self, model: Any, visit: Visit) -> None:
        if len(self._blocks) > 1:  # else the loss is a rounding error, whose norm has a gradient of full size
            own = self._blocks[visit.client or 0].to(visit.device)
            model.directions = visit.buffer("ssd/directions", like=own).copy_(own)
