"""Barlow Twins (Zbontar et al., 2021)."""

from torch import Tensor, nn

from flight.errors import check_positive, check_range
from flight.models.base import Augmentation, MakeOptimizer, SelfSupervised
from flight.models.heads import Encoder, deep_head, head_sizes, width_of
from flight.models.losses import barlow_twins_loss


class BarlowTwins(SelfSupervised):
    """Barlow Twins (Zbontar et al., 2021), whose embedding dimensions agree between views and differ from each other.

    Args:
        backbone: The network that maps images to features. It needs an attribute `width`, the features' length.
        augment: A function that makes one random view of a batch of images, such as `flight.data.Augment()`, or a
            torchvision transform. Without it, each item of the data must be `((view 1, view 2), label)`.
        optimizer: A function from the parameters to an optimiser. By default it is `Optimizer()`, which is SGD.
        hidden: The hidden width of the projector, the small network on top of the backbone. By default it is 2048, or
            256 on a backbone with fewer than 512 features.
        out: The projector's output width. By default it is 2048, or 64 on such a backbone.
        redundancy: The weight of the correlations between different dimensions in the loss.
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
