"""Weighted nearest-neighbour classification by cosine similarity (Wu et al., 2018)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from flight.errors import SetupError, check_count, check_positive

QUERY_BLOCK = 256
BANK_BLOCK = 16384


def knn_predict(queries: Tensor, bank: Tensor, labels: Tensor, k: int, temperature: float) -> Tensor:
    """A label for each query: its `k` most similar bank items vote with weight exp(similarity / temperature).

    Maps (queries, width), (items, width) and (items,) to (queries,). Features need not be normalised. `k` is
    capped at the bank's size, ties go to the lowest label, and the memory used does not grow with the bank.
    """
    return vote(*neighbours(queries, bank, k), labels, temperature)


def knn_accuracy(
    queries: Tensor,
    truth: Tensor,
    bank: Tensor,
    labels: Tensor,
    k: int,
    temperature: float,
    own: Tensor | None = None,
) -> float:
    """Top-1 accuracy in percent, or NaN if some features are not finite."""
    if not (queries.isfinite().all() and bank.isfinite().all()):
        return float("nan")
    predicted = vote(*neighbours(queries, bank, k, own), labels, temperature)
    return 100 * int((predicted == truth.to(predicted.device)).sum()) / len(truth)


def neighbours(queries: Tensor, bank: Tensor, k: int, own: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The similarities and bank rows of each query's nearest items, nearest first.

    `own` gives the bank row that each query itself is, or -1. That row is never its neighbour.
    """
    check_count("k", k)
    if queries.ndim != 2 or bank.ndim != 2 or queries.shape[1] != bank.shape[1] or not len(bank):
        raise SetupError(
            f"Queries of shape {tuple(queries.shape)} and a bank of {tuple(bank.shape)}: "
            "give rows of features of one width, and at least one in the bank."
        )
    dtype = torch.promote_types(torch.promote_types(queries.dtype, bank.dtype), torch.float32)
    blocks = F.normalize(queries.to(dtype), dim=1).split(QUERY_BLOCK)
    best = [block.new_empty(len(block), 0) for block in blocks]
    rows = [values.long() for values in best]
    with torch.autocast(queries.device.type, enabled=False):
        for start in range(0, len(bank), BANK_BLOCK):
            items = F.normalize(bank[start : start + BANK_BLOCK].to(queries.device, dtype), dim=1)
            for index, block in enumerate(blocks):
                similarity = block @ items.T
                if own is not None:
                    itself = own[index * QUERY_BLOCK :][: len(block), None].to(block.device) - start
                    similarity.masked_fill_(
                        torch.arange(len(items), device=block.device) == itself, -torch.inf
                    )
                values, found = similarity.topk(min(k, len(items)), dim=1, sorted=False)
                values, found = (
                    torch.cat([best[index], values], 1),
                    torch.cat([rows[index], found + start], 1),
                )
                best[index], order = values.topk(min(k, values.shape[1]), dim=1)
                rows[index] = found.gather(1, order)
    return torch.cat(best), torch.cat(rows)


def vote(similarity: Tensor, rows: Tensor, labels: Tensor, temperature: float) -> Tensor:
    check_positive("temperature", temperature)
    if labels.ndim != 1 or (rows.numel() and int(rows.max()) >= len(labels)):
        raise SetupError(f"Labels of shape {tuple(labels.shape)}: give one for each item of the bank.")
    # On the CPU the sums have a fixed order. Subtracting the top similarity keeps the weights from overflowing.
    classes, numbers = labels.cpu().unique(return_inverse=True)
    predicted = []
    for values, found in zip(similarity.cpu().split(QUERY_BLOCK), rows.cpu().split(QUERY_BLOCK), strict=True):
        weights = ((values.double() - values[:, :1]) / temperature).exp()
        scores = weights.new_zeros(len(found), len(classes)).scatter_add_(1, numbers[found], weights)
        predicted.append(classes[scores.argmax(dim=1)])
    return torch.cat(predicted).to(similarity.device)
