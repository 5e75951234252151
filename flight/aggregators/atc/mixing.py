"""The share of each client's update that every other receives."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from flight.aggregators.atc.circles import circles_of, cluster, cosine_distances, rank
from flight.errors import SetupError, check_count, check_positive, check_range
from flight.files import plain

_BLOCK_WIDTH = 2**16


def atc_mixing(
    updates: Tensor,
    sizes: Sequence[float] | Tensor,
    *,
    groups: int | None = None,
    top_k: int | Sequence[int] | None = None,
    inside_weight: float = 1.0,
    outside_weight: float = 0.0,
) -> Tensor:
    """Return the matrix by which Assign-Then-Contrast (Dong et al., 2022) mixes the clients' updates.

    Each client has a circle of clients whose updates are like its own. Without `groups` or `top_k`, that circle is
    everybody. A count above the number of clients means that number.

    Args:
        updates: The clients' deltas, of shape (clients, parameters).
        sizes: A positive number for each client, in proportion to which its update counts.
        groups: The number of clusters, as in the Assign stage. A client's circle is then its cluster.
        top_k: Instead of `groups`, the size of a circle, as in the Contrast stage. A client's circle is then that
            many nearest clients, itself included. Give one number, or one for each client.
        inside_weight: The factor on updates from within a client's circle.
        outside_weight: The factor on all other updates.

    Returns:
        A matrix of shape (clients, clients). Row i sums to 1, and holds the share of each update that client i
        receives.
    """
    if updates.ndim != 2 or not len(updates) or not updates.is_floating_point():
        raise SetupError(
            f"The updates are {updates.dtype} of shape {tuple(updates.shape)}: "
            "give floats of shape (clients, parameters)."
        )
    if groups is not None and top_k is not None:
        raise SetupError(f"groups={groups} and top_k={top_k}: give groups for Assign or top_k for Contrast.")
    check_positive("inside_weight", inside_weight)
    check_range("outside_weight", outside_weight, 0)
    distances = cosine_distances(updates)
    if groups is None:
        counts = circle_sizes("top_k", top_k, len(updates))
        circles = [ranking[:k] for ranking, k in zip(rank(distances), counts, strict=True)]
    else:
        check_count("groups", groups)
        circles = circles_of(cluster(distances, groups))
    return torch.from_numpy(shares(circles, sizes, inside_weight, outside_weight)).to(updates)


def circle_sizes(name: str, top_k: int | Sequence[int] | None, clients: int) -> list[int]:
    """One checked k for each client."""
    given = clients if top_k is None else plain(top_k)
    counts = list(given) if isinstance(given, list | range) else [given] * clients
    if len(counts) != clients:
        raise SetupError(
            f"{name} has {len(counts)} entries for {clients} clients: give one number, or one each."
        )
    for count in counts:
        check_count(name, count)
    return counts


def shares(
    circles: Sequence[Sequence[int]], sizes: Sequence[float] | Tensor, inside: float, outside: float
) -> np.ndarray:
    """The mixing matrix in float64, given each client's circle."""
    if len(sizes) != len(circles):
        raise SetupError(f"{len(sizes)} sizes for {len(circles)} updates: give one for each.")
    masses = [plain(size) for size in sizes]
    for client, mass in enumerate(masses):
        check_positive(f"sizes[{client}]", mass)
    matrix = np.full((len(circles), len(circles)), float(outside))
    for client, circle in enumerate(circles):
        matrix[client, list(circle)] = inside
    matrix *= np.array(masses)
    return matrix / matrix.sum(axis=1, keepdims=True)


def mix_in_place(deltas: Tensor, matrix: np.ndarray) -> None:
    """Replace (clients, parameters) by `matrix @ deltas`, without a second copy of them."""
    weights = torch.from_numpy(matrix).to(deltas)
    for block in deltas.split(_BLOCK_WIDTH, dim=1):
        block.copy_(weights @ block)


def mix_buffers(buffers: Sequence[Mapping[str, Tensor]], matrix: np.ndarray) -> list[dict[str, Tensor]]:
    """Each client's new buffers: the mean of the values under its row, or for integers their maximum.

    Values are mixed and not their changes, which could make a variance negative.
    """
    weights = torch.from_numpy(matrix)
    mixed: list[dict[str, Tensor]] = [{} for _ in buffers]
    for name, first in buffers[0].items():
        values = torch.stack([client[name] for client in buffers]).cpu()
        if not (values == values[0]).all():  # a constant, even an infinite mask, stays exactly as it is
            if values.is_floating_point():
                values = torch.tensordot(weights, values.double(), dims=1)
            else:
                values = torch.stack([values[row > 0].amax(dim=0) for row in weights])
        for client, value in zip(mixed, values.to(first), strict=True):
            client[name] = value
    return mixed
