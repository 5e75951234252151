"""Whose updates resemble whose: distances, groups and rankings. Clients are row numbers here."""

import numpy as np
import torch
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from flight.core.columns import column_blocks
from flight.errors import SetupError


def cosine_distances(updates: Tensor) -> np.ndarray:
    """One minus the cosine of each pair of rows: (clients, parameters) to (clients, clients) in float64.

    A zero update is at distance 1 from every other.
    """
    gram = torch.zeros((), dtype=torch.float64)
    for block in column_blocks(updates):
        wide = block.double()
        gram = gram + wide @ wide.T
    products = gram.cpu().numpy()
    norms = np.sqrt(products.diagonal())
    if broken := np.flatnonzero(~np.isfinite(norms)).tolist():
        raise SetupError(f"The update of client {broken[0]} is not finite: leave it out, or lower local.lr.")
    norms = np.where(norms > 0, norms, 1)
    # Rounding lets parallel updates tie exactly, so that ids decide between them and noise does not.
    distances = np.triu((1 - products / np.outer(norms, norms)).round(12).clip(0, 2), 1)
    return distances + distances.T


def cluster(distances: np.ndarray, count: int) -> list[list[int]]:
    """Merge by average linkage until `count` groups remain. Groups, and the members of each, are sorted."""
    clients = len(distances)
    groups = {client: [client] for client in range(clients)}
    if count < clients:
        merges = linkage(squareform(distances), method="average")[: clients - count, :2]
        for step, (first, second) in enumerate(merges.astype(int).tolist()):
            groups[clients + step] = groups.pop(first) + groups.pop(second)
    return sorted(sorted(group) for group in groups.values())


def rank(distances: np.ndarray) -> list[list[int]]:
    """For each client, all clients from the nearest: itself first, and ties in order of id."""
    return np.argsort(distances - np.eye(len(distances)), axis=1, kind="stable").tolist()


def circles_of(groups: list[list[int]]) -> list[list[int]]:
    """Each client's own group."""
    found = {client: group for group in groups for client in group}
    return [found[client] for client in sorted(found)]
