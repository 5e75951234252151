"""How far apart the clients' latest updates are."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from flight.core.columns import Rows, column_blocks
from flight.core.distances import inner_products, squared_distances_between
from flight.samplers import condensed

DISTANCES = ("angle", "l2", "l1")
_TILE_BYTES = 2**27  # of updates on each side of one comparison
_LARGEST = 1e100  # Ward's sums of squares must stay finite


def informative(update: Tensor) -> bool:
    """Whether an update is neither zero nor unusable. Any other leaves its client without history."""
    return update.numel() > 0 and 0 < float(update.detach().abs().max()) < _LARGEST


def distances_between(rows: Rows, others: Rows, distance: str) -> Tensor:
    """The (rows, others) distances. Two zero vectors are at angle 0, and at a right angle to any other."""
    if distance == "l2":
        return squared_distances_between(rows, others).sqrt()
    if distance == "l1":
        total = torch.zeros((), dtype=torch.float64)
        for block in column_blocks([*rows, *others]):
            wide = block.double()
            total = total + torch.cdist(wide[: len(rows)], wide[len(rows) :], p=1)
        return total.cpu()
    products, row_norms, other_norms = inner_products(rows, others)
    lengths = row_norms.sqrt()[:, None] * other_norms.sqrt()
    angles = (products / lengths).clamp(-1, 1).arccos().masked_fill(lengths == 0, math.pi / 2)
    return angles.masked_fill((row_norms == 0)[:, None] & (other_norms == 0), 0)


def refresh(
    matrix: np.ndarray,
    changed: Sequence[int],
    known: Sequence[int],
    update_of: Callable[[int], Tensor],
    distance: str,
) -> None:
    """Compute the distances of the `changed` clients again, holding few updates at a time.

    `matrix` is square or condensed. `known` are the clients with an informative update, which `update_of`
    fetches. All others count as zero.
    """
    if not known:
        matrix[:] = 0
        return
    count = condensed.side(matrix)
    unknown = np.setdiff1d(np.arange(count), known)
    zero = torch.zeros_like(update_of(known[0]))
    size, has_history = max(1, _TILE_BYTES // zero.nbytes), set(known)
    for clients in _tiles(changed, size):
        rows = [update_of(client) if client in has_history else zero for client in clients]
        fresh = np.empty((len(clients), count))
        if len(unknown):
            fresh[:, unknown] = distances_between(rows, [zero], distance).numpy()
        for others in _tiles(known, size):
            fresh[:, others] = distances_between(
                rows, [update_of(other) for other in others], distance
            ).numpy()
        among = np.triu(fresh[:, clients], 1)
        fresh[:, clients] = among + among.T
        for client, row in zip(clients, fresh, strict=True):
            condensed.put_row(matrix, client, row)


def _tiles(clients: Sequence[int], size: int) -> Iterator[list[int]]:
    return (list(clients[start : start + size]) for start in range(0, len(clients), size))
