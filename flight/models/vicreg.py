"""Variance-invariance-covariance regularisation (Bardes et al., 2022)."""

from torch import Tensor, nn

from flight.errors import check_positive, check_range
from flight.models.base import Augmentation, MakeOptimizer, SelfSupervised
from flight.models.heads import Encoder, deep_head, head_sizes, width_of
from flight.models.losses import vicreg_loss


class VICReg(SelfSupervised):
    """Draws the views together, while each column of the embeddings keeps its spread and differs from the others.

    Args:
        backbone: Maps images to features of the length `backbone.width`.
        augment: Makes each view of a batch.
        optimizer: Makes the optimiser from the parameters.
        hidden: Hidden width of the projector. By default it follows the backbone.
        out: Its output width.
        invariance: The weight of the distance between the views.
        variance: That of the spread which a column lacks.
        covariance: That of the covariances between columns.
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
        invariance: float = 25.0,
        variance: float = 25.0,
        covariance: float = 1.0,
        scale: float = 0.12,
    ) -> None:
        check_range("model.invariance", invariance, 0)
        check_range("model.variance", variance, 0)
        check_range("model.covariance", covariance, 0)
        check_positive("model.scale", scale)
        projector = deep_head(width_of(backbone), *head_sizes(backbone, hidden, out, published=(2048, 2048)))
        super().__init__(Encoder(backbone, projector), augment, optimizer)
        self.invariance, self.variance, self.covariance = invariance, variance, covariance
        self.scale = scale

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        z1, z2 = self.encoder(x1), self.encoder(x2)
        return self.scale * vicreg_loss(z1, z2, self.invariance, self.variance, self.covariance)
