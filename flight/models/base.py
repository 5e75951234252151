"""What the built-in image models have in common."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from flight.core.tracing import is_stacked
from flight.core.views import augmented
from flight.errors import SetupError
from flight.models.heads import Encoder
from flight.models.optimizer import Optimizer

Augmentation = Callable[[Tensor], Tensor]
MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


class ImageModel(LightningModule):
    """A module with an optimiser, and an augmentation that works on whole batches on the training device."""

    def __init__(self, augment: Augmentation | None, optimizer: MakeOptimizer) -> None:
        super().__init__()
        self.augment = augment
        self.make_optimizer = optimizer

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.make_optimizer(self.parameters())


class SelfSupervised(ImageModel):
    """Learns from two views of each image. A batch is images, or (images, labels) whose labels go unread.

    Without `augment`, the data set supplies the views: ((view 1, view 2), labels).
    """

    uses_labels = False
    smallest_batch = 2
    feature_views = 2
    compiled_methods = ("loss", "augment")

    def __init__(
        self, encoder: Encoder, augment: Augmentation | None, optimizer: MakeOptimizer | None
    ) -> None:
        super().__init__(augment, optimizer or Optimizer())
        self.encoder = encoder

    @property
    def evaluated_encoder(self) -> Encoder:
        """The encoder that is scored and saved, which holds a `backbone` and its `projector`."""
        return self.encoder

    @property
    def backbone(self) -> nn.Module:
        """The network of that encoder that gives the features."""
        return self.evaluated_encoder.backbone

    def encode(self, images: Tensor) -> Tensor:
        """Return the backbone's features, of shape (batch, width).

        Args:
            images: A batch of shape (batch, channels, height, width), with values from 0 to 1.
        """
        return self.backbone(images)

    def project(self, features: Tensor) -> Tensor:
        """Return the projector's output, which is the embedding that the loss sees.

        Args:
            features: The backbone's features, as `encode` returns them.
        """
        return self.evaluated_encoder.projector(features)

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        """Return the method's loss as a scalar tensor. `training_step` calls it once for each batch.

        Args:
            x1: The first view of each image in the batch.
            x2: The second view of the same images, in the same order.
        """
        raise NotImplementedError

    def views(self, batch: Any, count: int = 2) -> list[Tensor]:
        """Return a list of views of a batch. They are made by `augment`, unless the data supply them.

        Args:
            batch: A tensor of images, a pair of (images, labels), or ((view 1, view 2), labels).
            count: The number of views, which is 1 or 2.
        """
        images = batch if isinstance(batch, Tensor) else batch[0]
        if not isinstance(images, Tensor):
            x1, x2 = images
            return [x1, x2][:count]
        if self.augment is None:
            raise SetupError(
                f"{type(self).__name__} needs two views of each image: "
                "pass augment=flight.data.Augment(), or let the data set give a pair of views."
            )
        return [augmented(self.augment, images) for _ in range(count)]

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        x1, x2 = self.views(batch)
        loss = self.loss(x1, x2)
        self.log("train/loss", loss, batch_size=len(x1))
        return loss


@torch.no_grad()
def follow(target: nn.Module, online: nn.Module, momentum: float) -> None:
    """Move the target's parameters towards the online network's. Its BatchNorm statistics stay its own."""
    followers: list[Tensor] = list(target.parameters())
    leaders: list[Tensor] = list(online.parameters())
    if not is_stacked(followers[0]):
        torch._foreach_lerp_(followers, leaders, 1 - momentum)
        return
    for follower, leader in zip(followers, leaders, strict=True):
        follower.add_(leader - follower, alpha=1 - momentum)
