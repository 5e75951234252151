"""Orchestra's loss and networks."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from flight.core import Callback
from flight.errors import SetupError, check_count, check_positive, check_range
from flight.errors.limits import check_weights
from flight.models.base import Augmentation, MakeOptimizer, SelfSupervised, follow
from flight.models.embeddings import matrices, unit
from flight.models.heads import Encoder, head_sizes, width_of
from flight.models.orchestra.sharing import OrchestraServer
from flight.models.rotation import TURNS, rotation_loss


def orchestra_loss(online: Tensor, target: Tensor, centroids: Tensor, temperature: float = 0.1) -> Tensor:
    """The cross-entropy from one view's softmax over the centroids to the other's. Only `online` gets a gradient.

    Args:
        online: The online encoder's embeddings (batch, width) of one view.
        target: The target encoder's, of the other.
        centroids: (clusters, width), used as they are.
        temperature: Divides the products of the unit embeddings with them.
    """
    check_positive("temperature", temperature)
    online, target, centroids = matrices("orchestra_loss", "BD BD GD", online, target, centroids.detach())
    with torch.autocast(online.device.type, enabled=False):
        own, wanted = (unit(z) @ centroids.T / temperature for z in (online, target.detach()))
        return -(wanted.softmax(dim=1) * own.log_softmax(dim=1)).sum(dim=1).mean()


class Orchestra(SelfSupervised):
    """Assigns both views of an image to the same of the server's clusters, and tells how a third was turned.

    Its target encoder is sent and averaged. It brings the server's part with it, which works beside any aggregator
    that has a global model and waits for its clients, and it trains only in a Federation.

    Args:
        backbone: The network that gives the features.
        augment: Makes a view of a batch.
        optimizer: Builds the optimiser from the parameters.
        hidden: The projector's hidden width. By default it follows the backbone.
        out: Its output width.
        temperature: That of the loss, and of the server's clustering.
        momentum: The share of itself that the target keeps before each forward pass.
        clusters: The server's centroids.
        local_clusters: The centroids that a client sends.
        memory: A client forms them from so many of its visit's last embeddings.
        cluster_steps: The server's steps in `orchestra_centroids`.
        rotation: Whether the rotation loss is added.
    """

    fastest_loop = "graph"
    feature_views = 1  # the online encoder sees the second view, and then the turned one
    # During a visit:
    centroids: Tensor | None = None
    remembered: Tensor

    def __init__(
        self,
        backbone: nn.Module,
        *,
        augment: Augmentation | None = None,
        optimizer: MakeOptimizer | None = None,
        hidden: int | None = None,
        out: int | None = None,
        temperature: float = 0.1,
        momentum: float = 0.996,
        clusters: int = 128,
        local_clusters: int = 16,
        memory: int = 128,
        cluster_steps: int = 500,
        rotation: bool = True,
    ) -> None:
        check_positive("model.temperature", temperature)
        check_range("model.momentum", momentum, 0, 1)
        check_count("model.clusters", clusters, least=2)
        check_count("model.local_clusters", local_clusters)
        check_count("model.memory", memory, least=local_clusters)
        check_count("model.cluster_steps", cluster_steps)
        check_range("model.cluster_steps", cluster_steps, 1, 10**6)
        hidden, out = head_sizes(backbone, hidden, out, published=(512, 512))
        check_weights(f"model.clusters={clusters} and model.memory={memory}", (clusters + memory) * out)
        projector = nn.Sequential(
            nn.Linear(width_of(backbone), hidden, bias=False),
            nn.BatchNorm1d(hidden),
            nn.ReLU(inplace=True),
            nn.Linear(hidden, out, bias=False),
            nn.BatchNorm1d(out, affine=False),
        )
        super().__init__(Encoder(backbone, projector), augment, optimizer)
        self.target = deepcopy(self.encoder).requires_grad_(False)
        self.rotation = nn.Linear(out, TURNS) if rotation else None
        self.out, self.temperature, self.momentum, self.memory = out, temperature, momentum, memory
        self.clusters, self.local_clusters, self.cluster_steps = clusters, local_clusters, cluster_steps

    def server_callbacks(self) -> list[Callback]:
        return [OrchestraServer()]

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = super().training_step(batch, batch_idx)
        return loss if self.rotation is None else loss + rotation_loss(self, self.rotation, batch)

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        if self.centroids is None:
            raise SetupError("Orchestra needs a server's centroids. Train it in a flight.Federation.")
        follow(self.target, self.encoder, self.momentum)
        return orchestra_loss(self.encoder(x2), self.remember(x1), self.centroids, self.temperature)

    def remember(self, images: Tensor) -> Tensor:
        """The target's embeddings, which also join the end of the memory."""
        z = self.target(images)
        self.remembered.copy_(torch.cat([self.remembered, unit(z.to(self.remembered))])[-self.memory :])
        return z
