"""The spectral contrastive loss (HaoChen et al., 2021)."""

from torch import Tensor, nn

from flight.errors import check_positive
from flight.models.base import Augmentation, MakeOptimizer, SelfSupervised
from flight.models.heads import Encoder, head_sizes, mlp_head, width_of
from flight.models.losses import spectral_loss


class Spectral(SelfSupervised):
    """Spectral contrastive learning (HaoChen et al., 2021), which makes different images' embeddings orthogonal.

    It also draws the two views of each image together.

    Args:
        backbone: The network that maps images to features. It needs an attribute `width`, the features' length.
        augment: A function that makes one random view of a batch of images, such as `flight.data.Augment()`, or a
            torchvision transform. Without it, each item of the data must be `((view 1, view 2), label)`.
        optimizer: A function from the parameters to an optimiser. By default it is `Optimizer()`, which is SGD.
        hidden: The hidden width of the projector, the small network on top of the backbone. By default it is 2048, or
            256 on a backbone with fewer than 512 features.
        out: The projector's output width. By default it is 1000, or 64 on such a backbone.
        mu: The largest squared length of an embedding. Longer ones are shortened.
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
