"""Cross knowledge distillation (Han et al., 2022), in the form for SimCLR that its authors released."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from flight.core import ClientRule, Visit
from flight.core.batches import fetcher
from flight.core.copying import copy_module
from flight.core.weights import named_tensors
from flight.errors import SetupError, check_positive
from flight.models.base import Augmentation, MakeOptimizer, SelfSupervised
from flight.models.embeddings import divergence, matrices, unit
from flight.models.heads import Encoder, head_sizes, plain_head, width_of
from flight.models.losses import nt_xent_loss


def fedx_loss(
    z1: Tensor,
    z2: Tensor,
    zr: Tensor,
    p1: Tensor,
    p2: Tensor,
    g2: Tensor,
    gr: Tensor,
    temperature: float = 0.1,
    target_temperature: float = 0.1,
) -> Tensor:
    """Return FedX's loss: a contrastive and a relational term within a model, and both against the global model.

    A relational term asks that the two views of an image be alike in their similarities to random images.

    Args:
        z1: The embeddings of the first view of each image, of shape (batch, width).
        z2: The embeddings of the second view, in the same shape and order.
        zr: The embeddings of the random images, of shape (images, width).
        p1: The predictor's output for `z1`.
        p2: The predictor's output for `z2`.
        g2: The global encoder's embeddings of the second view. They get no gradient.
        gr: The global encoder's embeddings of the random images. They get no gradient either.
        temperature: The temperature that divides the cosines.
        target_temperature: The temperature in the target of the relational terms, which is the mean of the two views'
            relations.
    """
    check_positive("temperature", temperature)
    check_positive("target_temperature", target_temperature)
    z1, z2, zr, p1, p2, g2, gr = matrices("fedx_loss", "BD BD RD BD BD BD RD", z1, z2, zr, p1, p2, g2, gr)
    with torch.autocast(z1.device.type, enabled=False):
        loss = nt_xent_loss(z1, z2, temperature) + nt_xent_loss(p1, g2.detach(), temperature)
        for x1, x2, anchors in ((z1, z2, zr), (p1, p2, gr.detach())):
            cosines = unit(torch.stack([x1, x2])) @ unit(anchors).T
            target = (cosines / target_temperature).log_softmax(dim=2).logsumexp(dim=0) - math.log(2)
            first, second = (cosines / temperature).log_softmax(dim=2)
            loss = loss + (divergence(target, first) + divergence(target, second)) / 2
        return loss


class FedX(SelfSupervised):
    """FedX (Han et al., 2022), which is SimCLR that also learns from the global encoder that it received.

    It also keeps the two views of an image alike in their similarities to random images. It trains only in a
    Federation, whose visits bring both the encoder and those images.

    Args:
        backbone: The network that maps images to features. It needs an attribute `width`, the features' length.
        augment: A function that makes one random view of a batch of images, such as `flight.data.Augment()`, or a
            torchvision transform. Without it, each item of the data must be `((view 1, view 2), label)`.
        optimizer: A function from the parameters to an optimiser. By default it is `Optimizer()`, which is SGD.
        hidden: The hidden width of the projector and the predictor. By default it is 256.
        out: Their output width. By default it is 256, or 64 on a backbone with fewer than 512 features.
        temperature: The temperature that divides the cosines in `fedx_loss`.
        target_temperature: The temperature in the target of that loss's relational terms.
    """

    fastest_loop = "graph"
    compiled_methods = ("distilled_loss", "augment")
    received: Any = None  # during a visit, the frozen encoder

    def __init__(
        self,
        backbone: nn.Module,
        *,
        augment: Augmentation | None = None,
        optimizer: MakeOptimizer | None = None,
        hidden: int | None = None,
        out: int | None = None,
        temperature: float = 0.1,
        target_temperature: float = 0.1,
    ) -> None:
        check_positive("model.temperature", temperature)
        check_positive("model.target_temperature", target_temperature)
        hidden, out = head_sizes(backbone, hidden, out, published=(256, 256))
        super().__init__(Encoder(backbone, plain_head(width_of(backbone), hidden, out)), augment, optimizer)
        self.predictor = plain_head(out, hidden, out)
        self.temperature, self.target_temperature = temperature, target_temperature

    def client_rules(self) -> list[ClientRule]:
        """Return the client rule that brings the received encoder and the random images. `fit` calls it."""
        return [FedXClient()]

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        if self.received is None:
            raise SetupError("FedX distils the encoder that a server sent. Train it in a flight.Federation.")
        own = tree_map_only(Tensor, lambda joined: joined.chunk(2)[0], batch)
        drawn = tree_map_only(Tensor, lambda joined: joined.chunk(2)[1], batch)
        x1, x2 = self.views(own)
        loss = self.distilled_loss(x1, x2, *self.views(drawn, 1))
        self.log("train/loss", loss, batch_size=len(x1))
        return loss

    def distilled_loss(self, x1: Tensor, x2: Tensor, xr: Tensor) -> Tensor:
        """Return `fedx_loss` of one batch. `training_step` calls it in place of `loss`.

        Args:
            x1: The first view of each image in the batch.
            x2: The second view of the same images.
            xr: One view each of as many random images.
        """
        z1, z2, zr = self.encoder(torch.cat([x1, x2, xr])).chunk(3)
        p1, p2 = self.predictor(torch.cat([z1, z2])).chunk(2)
        g2, gr = self.received(torch.cat([x2, xr])).chunk(2)
        return fedx_loss(z1, z2, zr, p1, p2, g2, gr, self.temperature, self.target_temperature)


class FedXClient(ClientRule):
    """Lends the module a frozen copy of its encoder, and appends as many random images to each batch."""

    fastest_loop = "graph"

    def on_receive(self, model: Any, visit: Visit) -> None:
        frozen = copy_module(model.encoder).requires_grad_(False).eval()
        for name, tensor in named_tensors(frozen).items():
            tensor.data = visit.buffer(f"fedx/{name}", like=tensor).copy_(tensor)
        vars(model)["received"] = frozen  # as no submodule, it is neither sent, stored nor trained
        visit.scratch["fedx"] = fetcher(visit.data), visit.rng("fedx images")

    def on_batch(self, batch: Any, visit: Visit) -> Any:
        (fetch, rng), count, size = visit.scratch["fedx"], len(visit.data), len(tree_leaves(batch)[0])
        drawn = fetch(torch.from_numpy(rng.choice(count, size, replace=size > count)))
        return tree_map(
            lambda own, more: torch.cat([own, more]) if isinstance(own, Tensor) else own, batch, drawn
        )
