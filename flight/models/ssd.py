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
    """Return the loss of alignment and uniformity (Wang and Isola, 2020).

    It draws an image's two views together on the unit sphere, and spreads the rows of each view over it.

    Args:
        z1: The embeddings of the first view of each image, of shape (batch, width), with two rows or more.
        z2: The embeddings of the second view, in the same shape and order.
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
    """Return SSD's separation loss, which pulls a client's embeddings towards directions of its own.

    It is the Frobenius distance of the normalised rows from a copy that is stretched along those directions, divided
    by the batch size. The copy is normalised again, and passes no gradient.

    Args:
        z: The embeddings, of shape (batch, width).
        directions: The client's directions, as orthonormal columns of shape (width, any number).
        scale: The factor of the stretch.
    """
    check_positive("scale", scale)
    z, directions = matrices("ssd_separation_loss", "BD DM", z, directions)
    with torch.autocast(z.device.type, enabled=False):
        z = unit(z)
        stretched = unit(z + (scale - 1) * (z @ directions @ directions.T)).detach()
        return torch.linalg.vector_norm(z - stretched) / len(z)


def ssd_distillation_loss(h: Tensor, z: Tensor, temperature: float = 0.5) -> Tensor:
    """Return SSD's distillation loss, KL(softmax(z / T) ‖ softmax(h / T)), with gradients to both inputs.

    Args:
        h: The backbone's features, of shape (batch, width).
        z: The projector's output, in the same shape.
        temperature: The temperature T of both softmaxes.
    """
    check_positive("temperature", temperature)
    h, z = matrices("ssd_distillation_loss", "BD BD", h, z)
    with torch.autocast(z.device.type, enabled=False):
        return divergence((z / temperature).log_softmax(dim=1), (h / temperature).log_softmax(dim=1))


class SSD(SelfSupervised):
    """Soft separation and distillation (Fang et al., 2025), in which each client leans towards directions of its own.

    Its main loss is `align_uniform_loss`. A lone client, or the model under a plain Trainer, owns all directions, so
    there the separation loss is zero.

    Args:
        backbone: The network that maps images to features. It needs an attribute `width`, the features' length.
        augment: A function that makes one random view of a batch of images, such as `flight.data.Augment()`, or a
            torchvision transform. Without it, each item of the data must be `((view 1, view 2), label)`.
        optimizer: A function from the parameters to an optimiser. By default it is `Optimizer()`, which is SGD.
        hidden: The hidden width of the projector, the small network on top of the backbone. By default it is 2048, or
            256 on a backbone with fewer than 512 features.
        out: The projector's output width. It must be the backbone's width, which is the default.
        uniformity: The weight of the term that spreads the embeddings over the sphere.
        separation: The weight of `ssd_separation_loss`, which is averaged over the views.
        scale: The factor by which that loss stretches its target along the client's directions.
        distillation: The weight of `ssd_distillation_loss`, which is averaged over the views.
        distillation_temperature: The temperature of that loss.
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
        """Return the client rule that gives each client its directions. `fit` calls it."""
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
