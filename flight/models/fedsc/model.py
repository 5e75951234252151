"""FedSC's loss and networks."""

import torch
from torch import Tensor, nn

from flight.core import Callback
from flight.errors import check_count, check_positive, check_range
from flight.errors.limits import check_weights
from flight.models.base import Augmentation, MakeOptimizer, SelfSupervised
from flight.models.embeddings import matrices
from flight.models.fedsc.sharing import FedSCServer, fedsc_correlation
from flight.models.heads import Encoder, head_sizes, plain_head, width_of
from flight.models.losses import clip_rows


def fedsc_loss(z1: Tensor, z2: Tensor, others: Tensor, alpha: float | Tensor, mu: float = 4.0) -> Tensor:
    """Return FedSC's spectral loss, which contrasts a batch with itself and with the other clients' embeddings.

    With a and b the shortened rows of the two views and M their `fedsc_correlation`, it is −2 mean(a·b) + α tr(M M) +
    2 (1 − α) tr(M others).

    Args:
        z1: The embeddings of the first view of each image, of shape (batch, width).
        z2: The embeddings of the second view, in the same shape and order.
        others: The mean `fedsc_correlation` of the other clients, of shape (width, width). It gets no gradient.
        alpha: The share of the contrast that is with the batch itself, from 0 to 1.
        mu: The largest squared length of a row. Longer ones are shortened.
    """
    if not isinstance(alpha, Tensor):
        check_range("alpha", alpha, 0, 1)
    z1, z2, others = matrices("fedsc_loss", "BD BD DD", z1, z2, others.detach())
    own = fedsc_correlation(z1, z2, mu)
    with torch.autocast(z1.device.type, enabled=False):
        agreement = (clip_rows(z1, mu) * clip_rows(z2, mu)).sum(dim=1).mean()
        return (own * (alpha * own + 2 * (1 - alpha) * others)).sum() - 2 * agreement  # as M is symmetric


class FedSC(SelfSupervised):
    """FedSC, which contrasts a client's images with other clients' through the correlations of their embeddings.

    Each client sends the server its correlation matrix, and receives the others' mean. The model brings that exchange
    with it, which works beside any aggregator that has a global model.

    Args:
        backbone: The network that maps images to features. It needs an attribute `width`, the features' length.
        augment: A function that makes one random view of a batch of images, such as `flight.data.Augment()`, or a
            torchvision transform. Without it, each item of the data must be `((view 1, view 2), label)`.
        optimizer: A function from the parameters to an optimiser. By default it is `Optimizer()`, which is SGD.
        hidden: The hidden width of the projector, the small network on top of the backbone. By default it is 1024, or
            256 on a backbone with fewer than 512 features.
        out: The projector's output width. By default it is 512, or 64 on such a backbone.
        mu: The largest squared length of an embedding. Longer ones are shortened.
        share: Whether matrices are exchanged. If false, a client contrasts only within its batch, as a lone client
            does and as the model does under a plain Trainer.
        passes: The number of passes over a client's images, each with two fresh views, from which its matrix is made.
        noise: The standard deviation of the Gaussian noise on each entry of that matrix. No privacy is claimed.
    """

    fastest_loop = "graph"
    # During a visit in which matrices are shared:
    others: Tensor | None = None
    alpha: float | Tensor = 1.0

    def __init__(
        self,
        backbone: nn.Module,
        *,
        augment: Augmentation | None = None,
        optimizer: MakeOptimizer | None = None,
        hidden: int | None = None,
        out: int | None = None,
        mu: float = 4.0,
        share: bool = True,
        passes: int = 5,
        noise: float = 0.0,
    ) -> None:
        check_positive("model.mu", mu)
        check_count("model.passes", passes)
        check_range("model.passes", passes, 1, 10**6)
        check_range("model.noise", noise, 0)
        hidden, out = head_sizes(backbone, hidden, out, published=(1024, 512))
        check_weights(f"model.out={out}", out * out)
        super().__init__(Encoder(backbone, plain_head(width_of(backbone), hidden, out)), augment, optimizer)
        self.out, self.mu, self.share, self.passes, self.noise = out, mu, share, passes, noise

    def server_callbacks(self) -> list[Callback]:
        """Return the callbacks that the module needs, which is one that exchanges the matrices. `fit` calls it."""
        return [FedSCServer(self.out)] if self.share else []

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        z1, z2 = self.encoder(x1), self.encoder(x2)
        others = z1.new_zeros(self.out, self.out) if self.others is None else self.others
        return fedsc_loss(z1, z2, others, self.alpha, self.mu)
