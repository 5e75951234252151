"""Self-supervised losses. Embeddings are (batch, width), not normalised; each loss is a scalar."""

import torch
from torch import Tensor
from torch.nn import functional as F


def widened(embeddings: Tensor) -> Tensor:
    """In at least float32: half precision is too coarse for cosines near 1, and for logits at a low temperature."""
    return embeddings.to(torch.promote_types(embeddings.dtype, torch.float32))


def clip_rows(embeddings: Tensor, mu: float) -> Tensor:
    """Each row that is longer than √mu, shortened to that length. Gradients pass through the length too."""
    z = widened(embeddings)
    return z * (z.square().sum(dim=1, keepdim=True) / mu).clamp(min=1).rsqrt()


def _unit(embeddings: Tensor) -> Tensor:
    return F.normalize(widened(embeddings), dim=1)


def _cosine(a: Tensor, b: Tensor, stop_gradient: bool) -> Tensor:
    return (_unit(a) * _unit(b.detach() if stop_gradient else b)).sum(dim=1).mean()


def symmetric_loss(z1: Tensor, z2: Tensor, *, stop_gradient: bool = True) -> Tensor:
    """Minus the mean cosine of two views' projections, in one direction despite the name."""
    return -_cosine(z1, z2, stop_gradient)


def simsiam_loss(p1: Tensor, p2: Tensor, z1: Tensor, z2: Tensor, *, stop_gradient: bool = True) -> Tensor:
    """Each view's prediction against the other's projection, from -1 to 1 (Chen and He, 2021)."""
    return -(_cosine(p1, z2, stop_gradient) + _cosine(p2, z1, stop_gradient)) / 2


def byol_loss(p1: Tensor, p2: Tensor, t1: Tensor, t2: Tensor, *, stop_gradient: bool = True) -> Tensor:
    """Each view's prediction against the other's target, summed, from 0 to 8 (Grill et al., 2020)."""
    return 4 - 2 * (_cosine(p1, t2, stop_gradient) + _cosine(p2, t1, stop_gradient))


def nt_xent_loss(z1: Tensor, z2: Tensor, temperature: float) -> Tensor:
    """Pick each embedding's other view out of the remaining 2 × batch - 1 (Chen et al., 2020)."""
    with torch.autocast(z1.device.type, enabled=False):
        z = _unit(torch.cat([z1, z2]))
        itself = torch.eye(len(z), dtype=torch.bool, device=z.device)
        logits = (z @ z.T / temperature).masked_fill_(itself, -torch.inf)
        return F.cross_entropy(logits, torch.arange(len(z), device=z.device).roll(len(z1)))


def moco_loss(q1: Tensor, q2: Tensor, k1: Tensor, k2: Tensor, queue: Tensor, temperature: float) -> Tensor:
    """InfoNCE of each view's query against the other's key, summed (He et al., 2020).

    `queue` is (length, width) and holds unit vectors.
    """
    with torch.autocast(q1.device.type, enabled=False):
        queries, keys = _unit(torch.cat([q1, q2])), _unit(torch.cat([k2, k1]).detach())
        positive = (queries * keys).sum(dim=1, keepdim=True)
        earlier = queue.to(queries.dtype, copy=True)  # the queue will have changed by the backward pass
        logits = torch.cat([positive, queries @ earlier.T], dim=1) / temperature
        return 2 * (logits.logsumexp(dim=1) - logits[:, 0]).mean()
