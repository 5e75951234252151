"""Clusters of equal size: a client's few, and the server's many."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from flight.errors import check_count, check_positive
from flight.models.embeddings import matrices, unit


def sinkhorn(scores: Tensor, sharpness: float = 25.0, iterations: int = 100) -> Tensor:
    """Share points among clusters so that all clusters are equally full, by the Sinkhorn-Knopp algorithm.

    Args:
        scores: How well each point fits each cluster, of shape (points, clusters).
        sharpness: The factor on the scores before the softmax. A larger one gives harder assignments.
        iterations: The largest number of iterations. Every tenth checks whether the shares have settled.

    Returns:
        Each point's shares, which sum to 1, in the shape of `scores`. They pass no gradient.
    """
    check_positive("sharpness", sharpness)
    check_count("iterations", iterations)
    (scores,) = matrices("sinkhorn", "NG", scores.detach())
    points, clusters = scores.shape
    with torch.autocast(scores.device.type, enabled=False):
        logs = (sharpness * scores).log_softmax(dim=1)
        # A column's factor cancels against `a`. This one keeps a cluster that fits no point from underflowing.
        kernel, b = (logs - logs.amax(dim=0)).exp(), scores.new_full((points,), 1 / points)
        for iteration in range(iterations):
            a = 1 / (clusters * (b @ kernel))
            before, b = b, 1 / (points * (kernel @ a))
            if iteration % 10 == 0 and (before / b - 1).abs().sum() < 0.01:
                break
        return points * b[:, None] * kernel * a


def orchestra_centroids(
    points: Tensor, centroids: Tensor, temperature: float = 0.1, steps: int = 500
) -> Tensor:
    """Return the centroids that Orchestra's server finds, as unit rows of shape (clusters, width).

    SGD moves them until the points' softmax over them resembles the even assignment of `sinkhorn`.

    Args:
        points: The unit vectors to cluster, of shape (points, width).
        centroids: The centroids to start from, of shape (clusters, width). They are not changed.
        temperature: The temperature that divides the inner products in the softmax.
        steps: The number of steps of SGD, whose momentum starts empty.
    """
    check_positive("temperature", temperature)
    check_count("steps", steps, least=0)
    given = matrices("orchestra_centroids", "ND GD", points, centroids)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(points.device.type, enabled=False):
        points, centroids = (each.detach().clone() for each in given)
        optimizer = torch.optim.SGD([centroids.requires_grad_()], lr=0.01, momentum=0.9, weight_decay=1e-4)
        for _ in range(steps):
            scores = points @ centroids.T
            loss = -F.cosine_similarity(sinkhorn(scores), (scores / temperature).softmax(dim=1)).mean()
            (centroids.grad,) = torch.autograd.grad(loss, centroids)
            optimizer.step()
            centroids.detach().copy_(unit(centroids.detach()))
    return centroids.detach()


def local_centroids(rows: Tensor, clusters: int, rng: np.random.Generator) -> Tensor:
    """Unit centroids of unit rows, by five rounds of k-means with even assignments. They never outnumber the rows."""
    centroids = rows[rng.permutation(len(rows))[:clusters]]
    for _ in range(5 if len(rows) else 0):
        chosen = sinkhorn(rows @ centroids.T, iterations=10).argmax(dim=1)
        members = F.one_hot(chosen, len(centroids)).T.to(rows)
        spare = rows[rng.integers(len(rows), size=len(centroids))]
        centroids = unit(members @ rows).where(members.any(dim=1, keepdim=True), spare)
    return centroids
