"""SimSiam (Chen and He, 2021) and its form without a predictor."""

from torch import Tensor, nn

from flight.errors import check_choice
from flight.models.base import Augmentation, MakeOptimizer, SelfSupervised
from flight.models.heads import Encoder, head_sizes, mlp_head, width_of
from flight.models.losses import simsiam_loss, symmetric_loss


class SimSiam(SelfSupervised):
    """SimSiam (Chen and He, 2021), in which one encoder sees both views and a predictor maps each to the other.

    Args:
        backbone: The network that maps images to features. It needs an attribute `width`, the features' length.
        augment: A function that makes one random view of a batch of images, such as `flight.data.Augment()`, or a
            torchvision transform. Without it, each item of the data must be `((view 1, view 2), label)`.
        optimizer: A function from the parameters to an optimiser. By default it is `Optimizer()`, which is SGD.
        hidden: The hidden width of the projector and the predictor. By default it is 4096, or 256 on a backbone with
            fewer than 512 features.
        out: Their output width. By default it is 2048, or 64 on such a backbone.
        predictor: "mlp", or "none" for the model that Zhuang et al. (2022) call Symmetric.
        stop_gradient: Whether the view that is being predicted is kept from the gradient.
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
        predictor: str = "mlp",
        stop_gradient: bool = True,
    ) -> None:
        check_choice("model.predictor", predictor, ("mlp", "none"))
        hidden, out = head_sizes(backbone, hidden, out)
        super().__init__(Encoder(backbone, mlp_head(width_of(backbone), hidden, out)), augment, optimizer)
        self.predictor = mlp_head(out, hidden, out) if predictor == "mlp" else None
        self.stop_gradient = stop_gradient

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        z1, z2 = self.encoder(x1), self.encoder(x2)
        if self.predictor is None:
            return symmetric_loss(z1, z2, stop_gradient=self.stop_gradient)
        return simsiam_loss(self.predictor(z1), self.predictor(z2), z1, z2, stop_gradient=self.stop_gradient)
