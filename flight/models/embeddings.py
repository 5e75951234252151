"""What the losses of the newer methods ask of their inputs."""

from functools import reduce

import torch
from torch import Tensor

from flight.errors import SetupError


def matrices(function: str, shapes: str, *tensors: Tensor) -> list[Tensor]:
    """The tensors in one type of at least 32 bits, if they have the shapes that a text such as "BD BD GD" gives.

    Each letter is a length of 1 or more, and the same wherever it stands.
    """
    lengths: dict[str, int] = {}
    for letters, tensor in zip(shapes.split(), tensors, strict=True):
        sizes = zip(letters, tensor.shape, strict=False)
        if tensor.ndim != len(letters) or any(not n or lengths.setdefault(key, n) != n for key, n in sizes):
            found = ", ".join(str(tuple(each.shape)) for each in tensors)
            wanted = ", ".join(f"({', '.join(each)})" for each in shapes.split())
            raise SetupError(f"{function} got the shapes {found}: give {wanted}, none of them empty.")
    kind = reduce(torch.promote_types, [tensor.dtype for tensor in tensors], torch.float32)
    return [tensor.to(kind) for tensor in tensors]


def unit(rows: Tensor) -> Tensor:
    """Each row at length 1. One of zeros stays as it is."""
    return torch.nn.functional.normalize(rows, dim=-1)


def divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """The rows' mean KL(p‖q). From logarithms, a probability that underflows still has a finite gradient."""
    return (log_p.exp() * (log_p - log_q)).sum(dim=1).mean()
