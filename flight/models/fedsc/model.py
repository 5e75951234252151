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
    """−2 mean(a·b) + α tr(M M) + 2 (1 − α) tr(M others), for the shortened rows a and b and their correlation M.

    Args:
        z1: One view's embeddings (batch, width).
        z2: The other view's.
        others: The other clients' mean `fedsc_correlation` (width, width). It gets no gradient.
        alpha: From 0 to 1, the share of the contrast that is with the batch itself.
        mu: Rows are shortened to at most √mu.
    """
    if not isinstance(alpha, Tensor):
        check_range("alpha", alpha, 0, 1)
    z1, z2, others = matrices("fedsc_loss", "BD BD DD", z1, z2, others.detach())
    own = fedsc_correlation(z1, z2, mu)
    with torch.autocast(z1.device.type, enabled=False):
        agreement = (clip_rows(z1, mu) * clip_rows(z2, mu)).sum(dim=1).mean()
        return (own * (alpha * own + 2 * (1 - alpha) * others)).sum() - 2 * agreement  # as M is symmetric


class FedSC(SelfSupervised):
    """Contrasts a client's images with other clients', through the correlation matrices of their embeddings.

    It brings the server's part with it, which works beside any aggregator that has a global model.

    Args:
        backbone: The network that gives the features.
        augment: Makes a view of a batch.
        optimizer: Builds the optimiser from the parameters.
        hidden: The projector's hidden width. By default it follows the backbone.
        out: Its output width.
        mu: Embeddings are shortened to at most √mu.
        share: If false no matrix is sent and α stays 1, as it does for a lone client or under a plain Trainer.
        passes: Over a client's images, each with two fresh views, for its matrix.
        noise: The deviation of the Gaussian noise on each entry that it sends. No privacy is claimed.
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
        return [FedSCServer(self.out)] if self.share else []

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        z1, z2 = self.encoder(x1), self.encoder(x2)
        others = z1.new_zeros(self.out, self.out) if self.others is None else self.others
        return fedsc_loss(z1, z2, others, self.alpha, self.mu)
