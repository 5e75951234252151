"""SimCLR (Chen et al., 2020)."""

import torch
from torch import Tensor, nn

from flight.errors import check_positive
from flight.models.base import Augmentation, MakeOptimizer, SelfSupervised
from flight.models.heads import Encoder, head_sizes, mlp_head, width_of
from flight.models.losses import nt_xent_loss


class SimCLR(SelfSupervised):
    """SimCLR (Chen et al., 2020), which learns to tell each image's other view from the rest of the batch.

    Both views pass through the encoder as one batch.

    Args:
        backbone: The network that maps images to features. It needs an attribute `width`, the features' length.
        augment: A function that makes one random view of a batch of images, such as `flight.data.Augment()`, or a
            torchvision transform. Without it, each item of the data must be `((view 1, view 2), label)`.
        optimizer: A function from the parameters to an optimiser. By default it is `Optimizer()`, which is SGD.
        hidden: The hidden width of the projector, the small network on top of the backbone. By default it is 4096, or
            256 on a backbone with fewer than 512 features.
        out: The projector's output width. By default it is 2048, or 64 on such a backbone.
        temperature: The temperature that divides the cosines in the loss.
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
    ) -> None:
        check_positive("model.temperature", temperature)
        projector = mlp_head(width_of(backbone), *head_sizes(backbone, hidden, out))
        super().__init__(Encoder(backbone, projector), augment, optimizer)
        self.temperature = temperature

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        z1, z2 = self.encoder(torch.cat([x1, x2])).chunk(2)
        return nt_xent_loss(z1, z2, self.temperature)
