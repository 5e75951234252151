"""Distances among clients in SciPy's condensed form: each pair once, the upper triangle row by row."""

import math

import numpy as np


def zeros(count: int) -> np.ndarray:
    return np.zeros(count * (count - 1) // 2)


def side(matrix: np.ndarray) -> int:
    """The number of clients in a square or a condensed matrix."""
    return len(matrix) if matrix.ndim == 2 else (1 + math.isqrt(1 + 8 * len(matrix))) // 2


def put_row(matrix: np.ndarray, client: int, row: np.ndarray) -> None:
    """Set a client's distances to all, in a square or a condensed matrix."""
    if matrix.ndim == 2:
        matrix[client] = matrix[:, client] = row
        return
    others = np.delete(np.arange(len(row)), client)
    matrix[_places(np.minimum(others, client), np.maximum(others, client), len(row))] = row[others]


def among(matrix: np.ndarray, clients: list[int]) -> np.ndarray:
    """The condensed matrix of some clients, given in ascending order. For all, it is no copy."""
    count, chosen = side(matrix), np.array(clients)
    if len(chosen) == count:
        return matrix
    part, start = zeros(len(chosen)), 0
    for position, client in enumerate(chosen, start=1):
        row = matrix[_places(client, chosen[position:], count)]
        part[start : start + len(row)] = row
        start += len(row)
    return part


def _places(lower: np.ndarray, higher: np.ndarray, count: int) -> np.ndarray:
    return lower * (2 * count - lower - 3) // 2 + higher - 1
