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
    """Return Orchestra's loss, the cross-entropy between two views' soft assignments to the centroids.

    Args:
        online: The online encoder's embeddings of one view, of shape (batch, width). Only they get a gradient.
        target: The target encoder's embeddings of the other view, in the same shape.
        centroids: The centroids, of shape (clusters, width), which are used as they are.
        temperature: The temperature that divides the inner products of the normalised embeddings with them.
    """
    check_positive("temperature", temperature)
    online, target, centroids = matrices("orchestra_loss", "BD BD GD", online, target, centroids.detach())
    with torch.autocast(online.device.type, enabled=False):
        own, wanted = (unit(z) @ centroids.T / temperature for z in (online, target.detach()))
        return -(wanted.softmax(dim=1) * own.log_softmax(dim=1)).sum(dim=1).mean()


class Orchestra(SelfSupervised):
    """Orchestra, which learns to assign both views of an image to the same one of the server's clusters.

    It also learns to tell how a third view was turned. Its target encoder, a slowly moving copy, is sent and
    averaged. The model brings the server's clustering with it, which works beside any aggregator that has a global
    model and waits for its clients. It trains only in a Federation.

    Args:
        backbone: The network that maps images to features. It needs an attribute `width`, the features' length.
        augment: A function that makes one random view of a batch of images, such as `flight.data.Augment()`, or a
            torchvision transform. Without it, each item of the data must be `((view 1, view 2), label)`.
        optimizer: A function from the parameters to an optimiser. By default it is `Optimizer()`, which is SGD.
        hidden: The hidden width of the projector, the small network on top of the backbone. By default it is 512, or
            256 on a backbone with fewer than 512 features.
        out: The projector's output width. By default it is 512, or 64 on such a backbone.
        temperature: The temperature of the loss, and of the server's clustering.
        momentum: The share of itself that the target keeps before each forward pass.
        clusters: The number of the server's centroids.
        local_clusters: The number of centroids that each client sends, which the server then clusters.
        memory: The number of its visit's last embeddings from which a client forms its centroids.
        cluster_steps: The number of steps that the server takes in `orchestra_centroids` in each round.
        rotation: Whether to add the loss of telling the number of quarter turns. It needs square images.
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
        """Return the callbacks that the module needs, which is one that finds the centroids. `fit` calls it."""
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
        """Return the target encoder's embeddings, and add them to the client's memory. This is for flight's own use.

        Args:
            images: One view of a batch.
        """
        z = self.target(images)
        self.remembered.copy_(torch.cat([self.remembered, unit(z.to(self.remembered))])[-self.memory :])
        return z
