"""The distributions of clustered sampling (Fraboni et al., 2021), in whole numbers.

With m draws and M examples in all, a client of n examples has mass m · n, and each draw holds mass M.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import pdist, squareform
from torch import Tensor

from flight.errors import SetupError, check_count
from flight.samplers import condensed

Draws = list[dict[int, int]]  # for each draw, the mass of each client that it may pick
Sizes = Sequence[int] | Tensor | np.ndarray
LINKAGE_INPUTS = ("distances", "rows")


def checked_sizes(sizes: Sizes, m: int) -> list[int]:
    check_count("m", m)
    listed = sizes.tolist() if isinstance(sizes, Tensor | np.ndarray) else list(sizes)
    whole = [int(size) if isinstance(size, float) and size.is_integer() else size for size in listed]
    for client, size in enumerate(whole):
        check_count(f"sizes[{client}]", size, least=0)
    if not any(whole):
        raise SetupError("No client holds an example: give at least one size above 0.")
    return [int(size) for size in whole]


def draws_by_size(sizes: Sequence[int], m: int) -> Draws:
    """Algorithm 1: pour the clients into the draws, from the largest to the smallest."""
    draws: Draws = [{} for _ in range(m)]
    order = sorted(range(len(sizes)), key=lambda client: -sizes[client])
    _pour(draws, ((client, m * sizes[client]) for client in order), sum(sizes))
    return draws


def draws_by_distance(sizes: Sequence[int], m: int, distances: np.ndarray, linkage_input: str) -> Draws:
    """Algorithm 2: put clients that are alike into one draw, so that a round has one of each kind.

    `distances` is condensed.
    """
    total = sum(sizes)
    own = [{client: total} for client, size in enumerate(sizes) for _ in range(m * size // total)]
    rest = {client: mass for client, size in enumerate(sizes) if (mass := m * size % total)}
    if not rest:
        return own
    groups = _ward_groups(rest, distances, total, linkage_input)
    groups.sort(key=lambda group: (-sum(rest[client] for client in group), group[0]))
    free = m - len(own)
    shared = [{client: rest[client] for client in group} for group in groups[:free]]
    _pour(shared, ((client, rest[client]) for group in groups[free:] for client in group), total)
    return own + shared


def probabilities(draws: Draws, clients: int) -> Tensor:
    """The (draws, clients) float64 matrix of the chance that a draw picks a client."""
    masses = torch.zeros(len(draws), clients, dtype=torch.float64)
    for row, draw in zip(masses, draws, strict=True):
        row[list(draw)] = torch.tensor(list(draw.values()), dtype=torch.float64)
    return masses / sum(draws[0].values())


def _pour(draws: Draws, masses: Iterable[tuple[int, int]], capacity: int) -> None:
    """Put as much of each client's mass as fits into the first draw that is not full, until none is left."""
    room = [capacity - sum(draw.values()) for draw in draws]
    row = 0
    for client, mass in masses:
        while mass:
            while not room[row]:
                row += 1
            draws[row][client] = part = min(mass, room[row])
            room[row] -= part
            mass -= part


def _ward_groups(
    masses: dict[int, int], distances: np.ndarray, capacity: int, linkage_input: str
) -> list[list[int]]:
    """The largest subtrees of Ward's tree whose mass fits into one draw, each in order of id."""
    clients = list(masses)
    pairs = condensed.among(distances, clients)
    if linkage_input == "rows":
        pairs = pdist(squareform(pairs))
    groups = {node: ([client], masses[client]) for node, client in enumerate(clients)}
    merges = linkage(pairs, method="ward")[:, :2].astype(int).tolist()
    for node, (a, b) in enumerate(merges, start=len(clients)):
        if a in groups and b in groups and (mass := groups[a][1] + groups[b][1]) <= capacity:
            groups[node] = (groups.pop(a)[0] + groups.pop(b)[0], mass)
    return [sorted(members) for members, _ in groups.values()]
