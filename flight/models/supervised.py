"""A plain classifier."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from flight.core import ClientRule
from flight.core.views import augmented
from flight.errors import check_choice, check_count
from flight.errors.limits import check_weights
from flight.models.balancing import BalanceClasses
from flight.models.base import Augmentation, ImageModel, MakeOptimizer
from flight.models.heads import width_of
from flight.models.optimizer import Optimizer


class Supervised(ImageModel):
    """An image classifier that consists of a backbone and a linear head, and trains under cross-entropy.

    Args:
        backbone: The network that maps images to features. It needs an attribute `width`, the features' length.
        classes: The number of classes. Labels count from 0.
        augment: A function that varies each training batch, such as `flight.data.Augment()`, or a torchvision
            transform. By default images are left as they are.
        optimizer: A function from the parameters to an optimiser. By default it is plain SGD at a rate of 0.05.
        private_head: Whether each client keeps a head of its own, so that only the backbone is shared.
        class_weights: "balanced" weights each class in the training loss by the inverse of its share of the client's
            own labels, so that no count leaves a client. By default all classes weigh the same.
    """

    fastest_loop = "graph"
    compiled_methods = ("_loss", "augment")
    class_weights: str | None = None
    loss_weights: Tensor  # only with `class_weights`

    def __init__(
        self,
        backbone: nn.Module,
        classes: int,
        *,
        augment: Augmentation | None = None,
        optimizer: MakeOptimizer | None = None,
        private_head: bool = False,
        class_weights: str | None = None,
    ) -> None:
        check_count("classes", classes)
        check_weights(f"classes={classes}", width_of(backbone) * classes)
        super().__init__(augment, optimizer or Optimizer(lr=0.05, momentum=0.0, weight_decay=0.0))
        self.backbone = backbone
        self.head = nn.Linear(width_of(backbone), classes)
        self.classes = classes
        self.private_modules: tuple[str, ...] = ("head",) if private_head else ()
        if class_weights is not None:
            check_choice("model.class_weights", class_weights, ("balanced",))
            self.class_weights = class_weights
            self.register_buffer("loss_weights", torch.ones(classes), persistent=False)

    def client_rules(self) -> list[ClientRule]:
        """Return the client rules that the module needs, which is one that sets any class weights. `fit` calls it."""
        return [BalanceClasses()] if self.class_weights else []

    def encode(self, images: Tensor) -> Tensor:
        """Return the backbone's features, of shape (batch, width).

        Args:
            images: A batch of shape (batch, channels, height, width), with values from 0 to 1.
        """
        return self.backbone(images)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits, of shape (batch, classes).

        Args:
            images: A batch of shape (batch, channels, height, width), with values from 0 to 1.
        """
        return self.head(self.backbone(images))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        images, labels = batch
        loss = self._loss(augmented(self.augment, images), labels)
        self.log("train/loss", loss, batch_size=len(labels))
        return loss

    def _loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self(images), labels, self.loss_weights if self.class_weights else None)
