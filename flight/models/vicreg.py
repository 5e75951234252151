"""Variance-invariance-covariance regularisation (Bardes et al., 2022)."""

from torch import Tensor, nn

from flight.errors import check_positive, check_range
from flight.models.base import Augmentation, MakeOptimizer, SelfSupervised
from flight.models.heads import Encoder, deep_head, head_sizes, width_of
from flight.models.losses import vicreg_loss


class VICReg(SelfSupervised):
    """VICReg (Bardes et al., 2022), which draws views together while the embedding's dimensions stay varied.

    Args:
        backbone: The network that maps images to features. It needs an attribute `width`, the features' length.
        augment: A function that makes one random view of a batch of images, such as `flight.data.Augment()`, or a
            torchvision transform. Without it, each item of the data must be `((view 1, view 2), label)`.
        optimizer: A function from the parameters to an optimiser. By default it is `Optimizer()`, which is SGD.
        hidden: The hidden width of the projector, the small network on top of the backbone. By default it is 2048, or
            256 on a backbone with fewer than 512 features.
        out: The projector's output width. By default it is 2048, or 64 on such a backbone.
        invariance: The weight of the distance between the two views.
        variance: The weight of the penalty on dimensions whose standard deviation is below 1.
        covariance: The weight of the covariances between different dimensions.
        scale: A factor on the whole loss, so that it suits SGD at the other models' learning rate.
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
