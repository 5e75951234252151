"""The spectral contrastive loss (HaoChen et al., 2021)."""

from torch import Tensor, nn

from flight.errors import check_positive
from flight.models.base import Augmentation, MakeOptimizer, SelfSupervised
from flight.models.heads import Encoder, head_sizes, mlp_head, width_of
from flight.models.losses import spectral_loss


class Spectral(SelfSupervised):
    """Aligns an image's two views, and makes those of different images orthogonal.

    Args:
        backbone: Maps images to features of the length `backbone.width`.
        augment: Makes each view of a batch.
        optimizer: Makes the optimiser from the parameters.
        hidden: Hidden width of the projector. By default it follows the backbone.
        out: Its output width.
        mu: The largest squared length of an embedding.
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
        mu: float = 1.0,
    ) -> None:
        check_positive("model.mu", mu)
        hidden, out = head_sizes(backbone, hidden, out, published=(2048, 1000))
        projector = mlp_head(width_of(backbone), hidden, out).append(nn.BatchNorm1d(out))
        super().__init__(Encoder(backbone, projector), augment, optimizer)
        self.mu = mu

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        return spectral_loss(self.encoder(x1), self.encoder(x2), self.mu)
