"""Inner products and distances between long vectors: in float64, on the CPU, in bounded memory."""

import torch
from torch import Tensor

from flight.core.columns import Rows, column_blocks

# A squared distance below this share of the two squared norms has lost too many digits to cancellation.
_CANCELLED = 1e-5


def inner_products(rows: Rows, others: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """The (rows, others) inner products, then the squared norms of the rows and of the others."""
    products = norms = torch.zeros((), dtype=torch.float64)
    count = len(rows)
    for block in column_blocks([*rows, *others]):
        wide = block.double()
        products = products + wide[:count] @ wide[count:].T
        norms = norms + torch.linalg.vector_norm(wide, dim=1).square()
    return products.cpu(), norms[:count].cpu(), norms[count:].cpu()


def squared_distances_between(rows: Rows, others: Rows) -> Tensor:
    """The (rows, others) squared Euclidean distances of finite vectors. One that overflows is infinite."""
    products, row_norms, other_norms = inner_products(rows, others)
    distances, doubtful = _from_products(products, row_norms, other_norms)
    for i, j in doubtful.nonzero().tolist():
        distances[i, j] = _from_difference(rows[i], others[j])
    return distances


def squared_distances(rows: Rows) -> Tensor:
    """The squared Euclidean distances among finite vectors. One that overflows is infinite.

    The matrix is exactly symmetric and equal vectors have equal rows, so that rounding decides no such tie.
    """
    gram = torch.zeros((), dtype=torch.float64)
    for block in column_blocks(rows):
        wide = block.double()
        gram = gram + wide @ wide.T
    gram = gram.cpu()
    distances, doubtful = _from_products(gram, gram.diagonal(), gram.diagonal())
    for i, j in doubtful.triu(1).nonzero().tolist():
        distances[i, j] = _from_difference(rows[i], rows[j])
    distances = distances.triu(1) + distances.triu(1).T
    first_equal = (distances == 0).byte().argmax(dim=1)
    return distances[first_equal][:, first_equal]


def _from_products(products: Tensor, row_norms: Tensor, other_norms: Tensor) -> tuple[Tensor, Tensor]:
    """Squared distances, and which of them cancelled or overflowed."""
    scale = row_norms[:, None] + other_norms
    distances = scale - 2 * products
    return distances, ~distances.isfinite() | (distances < _CANCELLED * scale)


def _from_difference(a: Tensor, b: Tensor) -> float:
    if torch.equal(a, b):
        return 0.0
    return sum(float((x.double() - y).square_().sum()) for x, y in column_blocks([a, b]))
