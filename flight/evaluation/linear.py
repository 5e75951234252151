"""The linear probe: softmax regression on frozen features."""

import math

import torch
from torch import Tensor

from flight.core import seeding
from flight.errors import RunError, SetupError, check_count, check_positive
from flight.errors.types import typed

__all__ = ["linear_predict"]


@typed
def linear_predict(
    queries: Tensor,
    features: Tensor,
    labels: Tensor,
    *,
    epochs: int = 200,
    batch_size: int = 2048,
    lr: float = 3e-3,
    min_steps: int = 1000,
    standardize: bool = True,
    seed: int = 0,
) -> Tensor:
    """Classify features by a linear probe, which is one linear layer that Adam fits under cross-entropy.

    The procedure is that of Zhuang et al. (2022), with two guards against a fit that stops far from its optimum.
    `standardize=False, min_steps=0` turns them off.

    Args:
        queries: The features to classify, of shape (queries, width). They play no part in the fit.
        features: The features to fit on, of shape (items, width).
        labels: The label of each of those items.
        epochs: The number of passes over them.
        batch_size: The number of items in a batch.
        lr: The learning rate.
        min_steps: The fewest optimiser steps. A small set gets as many more epochs as this needs.
        standardize: Whether to standardise each feature by its mean and deviation in `features`.
        seed: The seed of the shuffling.

    Returns:
        A label for each query.
    """
    classes, logits = linear_logits(
        queries, features, labels, epochs, batch_size, lr, min_steps, standardize, seed
    )
    return classes[logits.argmax(dim=1)]


def linear_logits(
    queries: Tensor,
    features: Tensor,
    labels: Tensor,
    epochs: int,
    batch_size: int,
    lr: float,
    min_steps: int,
    standardize: bool,
    seed: int,
) -> tuple[Tensor, Tensor]:
    """The labels that occur, and each query's logits for them."""
    check_count("epochs", epochs)
    check_count("batch_size", batch_size)
    check_count("min_steps", min_steps, least=0)
    check_positive("lr", lr)
    if not len(features) or len(labels) != len(features) or labels.min() < 0:
        raise SetupError("A linear probe needs at least one row of features, and a label for each.")
    features, queries = features.float(), queries.float()
    if standardize:
        deviation, mean = torch.std_mean(features, dim=0, correction=0)
        deviation = deviation.where(deviation > 0, 1)
        features, queries = (features - mean).div_(deviation), (queries - mean).div_(deviation)
    classes, targets = labels.to(features.device).unique(return_inverse=True)
    epochs = max(epochs, math.ceil(min_steps / math.ceil(len(features) / batch_size)))
    weight, bias = _fit(features, targets, len(classes), epochs, batch_size, lr, seed)
    logits = torch.addmm(bias.T, queries, weight.T)
    if not logits.isfinite().all():
        raise RunError("The linear probe's outputs are not finite. Check the features, or lower lr.")
    return classes, logits


@torch.no_grad()
def _fit(
    features: Tensor, targets: Tensor, classes: int, epochs: int, batch_size: int, lr: float, seed: int
) -> tuple[Tensor, Tensor]:
    # The problem is convex, so zero is as good a start as any.
    weight, bias = features.new_zeros(classes, features.shape[1]), features.new_zeros(classes, 1)
    optimizer = torch.optim.Adam([weight, bias], lr, fused=not features.is_mps)
    generator = torch.Generator().manual_seed(seeding.derive(seed, "linear probe"))
    minus_one = features.new_full((1, batch_size), -1)
    for _ in range(epochs):
        for rows in torch.randperm(len(features), generator=generator).to(features.device).split(batch_size):
            # The gradient is written out, with classes along the first axis, where softmax vectorises.
            batch = features.index_select(0, rows)
            errors = torch.addmm(bias, weight, batch.T).softmax(dim=0)
            errors.scatter_add_(0, targets[rows][None], minus_one[:, : len(rows)]).div_(len(rows))
            weight.grad, bias.grad = errors @ batch, errors.sum(dim=1, keepdim=True)
            optimizer.step()
    return weight, bias
