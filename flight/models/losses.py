"""Self-supervised losses. Embeddings are (batch, width), not normalised; each loss is a scalar."""

import torch
from torch import Tensor
from torch.nn import functional as F

from flight.errors import SetupError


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
    """Return SimSiam's loss (Chen and He, 2021), which lies between −1 and 1.

    It is minus the cosine of each view's prediction with the other view's embedding, averaged over the views.

    Args:
        p1: The predictor's output for the first view of each image, of shape (batch, width).
        p2: The predictor's output for the second view.
        z1: The encoder's embeddings of the first view, in the same shape.
        z2: The encoder's embeddings of the second view.
        stop_gradient: Whether `z1` and `z2` are kept from the gradient.
    """
    return -(_cosine(p1, z2, stop_gradient) + _cosine(p2, z1, stop_gradient)) / 2


def byol_loss(p1: Tensor, p2: Tensor, t1: Tensor, t2: Tensor, *, stop_gradient: bool = True) -> Tensor:
    """Return BYOL's loss (Grill et al., 2020), which lies between 0 and 8.

    It is 2 minus twice the cosine of each view's prediction with the other view's target, summed over the views.

    Args:
        p1: The predictor's output for the first view of each image, of shape (batch, width).
        p2: The predictor's output for the second view.
        t1: The target encoder's embeddings of the first view, in the same shape.
        t2: The target encoder's embeddings of the second view.
        stop_gradient: Whether `t1` and `t2` are kept from the gradient.
    """
    return 4 - 2 * (_cosine(p1, t2, stop_gradient) + _cosine(p2, t1, stop_gradient))


def nt_xent_loss(z1: Tensor, z2: Tensor, temperature: float) -> Tensor:
    """Return SimCLR's loss (Chen et al., 2020), for picking each embedding's other view out of all the others.

    Args:
        z1: The embeddings of the first view of each image, of shape (batch, width). They need not be normalised.
        z2: The embeddings of the second view, in the same shape and order.
        temperature: The temperature that divides the cosines.
    """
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


def barlow_twins_loss(z1: Tensor, z2: Tensor, redundancy: float = 0.0051) -> Tensor:
    """Return the loss of Barlow Twins (Zbontar et al., 2021): the views' cross-correlation against the identity.

    Args:
        z1: The embeddings of the first view of each image, of shape (batch, width), with two rows or more.
        z2: The embeddings of the second view, in the same shape and order.
        redundancy: The weight of the entries off the diagonal.
    """
    _check_views("barlow_twins_loss", z1, z2)
    with torch.autocast(z1.device.type, enabled=False):
        a, b = ((z - z.mean(dim=0)) / (z.var(dim=0, correction=0) + 1e-5).sqrt() for z in _alike(z1, z2))
        correlation = a.T @ b / len(a)
        return (correlation.diagonal() - 1).square().sum() + redundancy * off_diagonal_squares(correlation)


def vicreg_loss(
    z1: Tensor, z2: Tensor, invariance: float = 25.0, variance: float = 25.0, covariance: float = 1.0
) -> Tensor:
    """Return VICReg's loss, whose three terms are scaled as in the code of Bardes et al. (2022).

    Args:
        z1: The embeddings of the first view of each image, of shape (batch, width), with two rows or more.
        z2: The embeddings of the second view, in the same shape and order.
        invariance: The weight of the mean squared difference between the views.
        variance: The weight of the mean amount by which a column's standard deviation falls short of 1.
        covariance: The weight of the squared covariances between columns, which are divided by the width and summed
            over the views.
    """
    _check_views("vicreg_loss", z1, z2)
    with torch.autocast(z1.device.type, enabled=False):
        z1, z2 = _alike(z1, z2)
        loss = invariance * (z1 - z2).square().mean()
        for z in (z1, z2):
            centred = z - z.mean(dim=0)
            matrix = centred.T @ centred / (len(z) - 1)
            loss = loss + variance / 2 * F.relu(1 - (matrix.diagonal() + 1e-4).sqrt()).mean()
            loss = loss + covariance * off_diagonal_squares(matrix) / len(matrix)
        return loss


def spectral_loss(z1: Tensor, z2: Tensor, mu: float = 1.0) -> Tensor:
    """Return the spectral contrastive loss (HaoChen et al., 2021).

    It rewards the inner product of an image's two views, and penalises the squared products of different images.

    Args:
        z1: The embeddings of the first view of each image, of shape (batch, width), with two rows or more.
        z2: The embeddings of the second view, in the same shape and order.
        mu: The largest squared length of a row. Longer ones are shortened, and the loss is divided by `mu`.
    """
    _check_views("spectral_loss", z1, z2)
    if not mu > 0:
        raise SetupError(f"spectral_loss got mu={mu}: use a number above 0.")
    with torch.autocast(z1.device.type, enabled=False):
        a, b = (clip_rows(z, mu) for z in _alike(z1, z2))
        products, pairs = a @ b.T, len(a) * (len(a) - 1)
        return (off_diagonal_squares(products) / pairs - 2 * products.diagonal().mean()) / mu


def off_diagonal_squares(matrix: Tensor) -> Tensor:
    """Their sum. Subtracting the diagonal's from that of all would lose the small ones to rounding."""
    diagonal = torch.eye(len(matrix), dtype=torch.bool, device=matrix.device)
    return matrix.masked_fill(diagonal, 0).square().sum()


def _alike(z1: Tensor, z2: Tensor) -> tuple[Tensor, Tensor]:
    kind = torch.promote_types(z1.dtype, z2.dtype)
    return widened(z1.to(kind)), widened(z2.to(kind))


def _check_views(loss: str, z1: Tensor, z2: Tensor) -> None:
    if z1.ndim != 2 or z1.shape != z2.shape or len(z1) < 2:
        raise SetupError(
            f"{loss} got the shapes {tuple(z1.shape)} and {tuple(z2.shape)}: "
            "give two tensors of one (batch, width), with a batch of 2 or more."
        )
