"""A plain classifier."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from flight.core.views import augmented
from flight.errors import check_count
from flight.errors.limits import check_weights
from flight.models.base import Augmentation, ImageModel, MakeOptimizer
from flight.models.heads import width_of
from flight.models.optimizer import Optimizer


class Supervised(ImageModel):
    """A backbone and a linear head under cross-entropy. With `private_head`, each client keeps its own head."""

    fastest_loop = "graph"
    compiled_methods = ("_loss", "augment")

    def __init__(
        self,
        backbone: nn.Module,
        classes: int,
        *,
        augment: Augmentation | None = None,
        optimizer: MakeOptimizer | None = None,
        private_head: bool = False,
    ) -> None:
        check_count("classes", classes)
        check_weights(f"classes={classes}", width_of(backbone) * classes)
        super().__init__(augment, optimizer or Optimizer(lr=0.05, momentum=0.0, weight_decay=0.0))
        self.backbone = backbone
        self.head = nn.Linear(width_of(backbone), classes)
        self.classes = classes
        self.private_modules: tuple[str, ...] = ("head",) if private_head else ()

    def encode(self, images: Tensor) -> Tensor:
        return self.backbone(images)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.backbone(images))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        images, labels = batch
        loss = self._loss(augmented(self.augment, images), labels)
        self.log("train/loss", loss, batch_size=len(labels))
        return loss

    def _loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self(images), labels)
