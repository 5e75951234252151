"""SimCLR (Chen et al., 2020)."""

import torch
from torch import Tensor, nn

from flight.errors import check_positive
from flight.models.base import Augmentation, MakeOptimizer, SelfSupervised
from flight.models.heads import Encoder, head_sizes, mlp_head, width_of
from flight.models.losses import nt_xent_loss


class SimCLR(SelfSupervised):
    """Tells each image's other view from the rest of the batch. Both views pass as one batch."""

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
