"""Telling by how many quarter turns an image was turned (Gidaris et al., 2018), as Orchestra and FedU2 do."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from flight.errors import SetupError
from flight.models.base import Augmentation, MakeOptimizer, SelfSupervised
from flight.models.heads import head_sizes
from flight.models.simclr import SimCLR

TURNS = 4


def turned(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each image after a random number of quarter turns, and those numbers."""
    if images.ndim != 4 or images.shape[2] != images.shape[3]:
        raise SetupError(
            f"The rotation loss turns square images, and a batch has the shape {tuple(images.shape)}. "
            "Crop them to a square, or set model.rotation=false."
        )
    turns = torch.randint(TURNS, (len(images),), device=images.device)
    every = torch.stack([images.rot90(count, (2, 3)) for count in range(TURNS)])
    return every[turns, torch.arange(len(images), device=images.device)], turns


def rotation_loss(model: SelfSupervised, head: nn.Module, batch: Any) -> Tensor:
    """The head's cross-entropy on the projections of a further view, turned. It is logged on its own."""
    images, turns = turned(*model.views(batch, 1))
    loss = F.cross_entropy(head(model.encoder(images)), turns)
    model.log("train/rotation_loss", loss, batch_size=len(images))
    return loss


class SimCLRRotation(SimCLR):
    """The model of FedU2, which is SimCLR with a linear head that tells how a third view was turned.

    Args:
        backbone: The network that maps images to features. It needs an attribute `width`, the features' length.
        augment: A function that makes one random view of a batch of images, such as `flight.data.Augment()`, or a
            torchvision transform. Without it, each item of the data must be `((view 1, view 2), label)`.
        optimizer: A function from the parameters to an optimiser. By default it is `Optimizer()`, which is SGD.
        hidden: The hidden width of the projector, the small network on top of the backbone. By default it is 2048, or
            256 on a backbone with fewer than 512 features.
        out: The projector's output width. By default it is 512, or 64 on such a backbone.
        temperature: The temperature that divides the cosines in SimCLR's loss.
        rotation: Whether to add the loss of telling the number of quarter turns. It needs square images.
    """

    fastest_loop = "graph"

    def __init__(
        self,
        backbone: nn.Module,
        *,
        augment: Augmentation | None = None,
        optimizer: MakeOptimizer | None = None,
        hidden: int | None = None,
        out: int | None = None,
        temperature: float = 0.07,
        rotation: bool = True,
    ) -> None:
        hidden, out = head_sizes(backbone, hidden, out, published=(2048, 512))
        super().__init__(
            backbone, augment=augment, optimizer=optimizer, hidden=hidden, out=out, temperature=temperature
        )
        self.rotation = nn.Linear(out, TURNS) if rotation else None

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = super().training_step(batch, batch_idx)
        return loss if self.rotation is None else loss + rotation_loss(self, self.rotation, batch)
