"""Barlow Twins (Zbontar et al., 2021)."""

from torch import Tensor, nn

from flight.errors import check_positive, check_range
from flight.models.base import Augmentation, MakeOptimizer, SelfSupervised
from flight.models.heads import Encoder, deep_head, head_sizes, width_of
from flight.models.losses import barlow_twins_loss


class BarlowTwins(SelfSupervised):
    """Makes each column of the embeddings agree between the views, and differ from the other columns.

    Args:
        backbone: Maps images to features of the length `backbone.width`.
        augment: Makes each view of a batch.
        optimizer: Makes the optimiser from the parameters.
        hidden: Hidden width of the projector. By default it follows the backbone.
        out: Its output width.
        redundancy: The weight of the correlations between different columns.
        scale: Multiplies the loss, so that it suits SGD at the other models' rate.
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
        redundancy: float = 0.0051,
        scale: float = 0.1,
    ) -> None:
        check_range("model.redundancy", redundancy, 0)
        check_positive("model.scale", scale)
        projector = deep_head(width_of(backbone), *head_sizes(backbone, hidden, out, published=(2048, 2048)))
        super().__init__(Encoder(backbone, projector), augment, optimizer)
        self.redundancy = redundancy
        self.scale = scale

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        return self.scale * barlow_twins_loss(self.encoder(x1), self.encoder(x2), self.redundancy)
