"""Weighted nearest-neighbour classification by cosine similarity (Wu et al., 2018)."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from flight.errors import RunError, SetupError, check_choice, check_count, check_positive
from flight.evaluation.features import LAYERS
from flight.evaluation.predictions import Predictions, fits_memory

QUERY_BLOCK = 256
BANK_BLOCK = 16384
Places = tuple[Tensor, Tensor]  # a number for each query and each bank item, equal where they are one example


@dataclass(frozen=True)
class Voting:
    """The `knn.*` settings."""

    k: int = 200
    temperature: float = 0.1
    layer: str = "backbone"

    def __post_init__(self) -> None:
        check_count("knn.k", self.k)
        check_positive("knn.temperature", self.temperature)
        check_choice("knn.layer", self.layer, LAYERS)


def knn_predict(queries: Tensor, bank: Tensor, labels: Tensor, k: int, temperature: float) -> Tensor:
    """Classify features by a weighted vote of their nearest neighbours under cosine similarity (Wu et al., 2018).

    Features need not be normalised, and the memory that is used does not grow with the bank.

    Args:
        queries: The features to classify, of shape (queries, width).
        bank: The features of labelled examples, of shape (items, width).
        labels: The label of each item in the bank.
        k: The number of neighbours that vote, or the bank's size if that is less.
        temperature: Each neighbour votes with the weight exp(similarity / temperature).

    Returns:
        A label for each query. A tie goes to the lowest label.
    """
    found = neighbours(queries, bank, k)
    check_comparable(queries, bank)
    return vote(*found, labels, temperature)


def check_comparable(queries: Tensor, bank: Tensor) -> None:
    if not (_comparable(queries) and _comparable(bank)):
        raise RunError(
            "Some features, or their lengths, are not finite, so they have no neighbours. Check the encoder."
        )


def knn_accuracy(
    queries: Tensor,
    truth: Tensor,
    bank: Tensor,
    labels: Tensor,
    k: int,
    temperature: float,
    own: Places | None = None,
) -> float:
    """Top-1 accuracy in percent, or NaN if some features are not finite."""
    if not (_comparable(queries) and _comparable(bank)):
        return float("nan")
    predicted = vote(*neighbours(queries, bank, k, own), labels, temperature)
    return 100 * int((predicted == truth.to(predicted.device)).sum()) / len(truth)


def knn_predictions(
    queries: Tensor,
    truth: Tensor,
    bank: Tensor,
    labels: Tensor,
    k: int,
    temperature: float,
    own: Places | None = None,
) -> Predictions:
    """The same vote, with each class's share of it as its chance."""
    finite = _comparable(queries) and _comparable(bank)
    classes, blocks = _votes(*neighbours(queries, bank, k, own), labels.long(), temperature)
    fits, parts = fits_memory(len(truth), len(classes)), []
    for votes, asked in zip(blocks, truth.cpu().long().split(QUERY_BLOCK), strict=True):
        shares = votes / votes.sum(dim=1, keepdim=True) if fits else None
        parts.append(
            Predictions(asked, classes[votes.argmax(dim=1)], classes, shares, torch.full(asked.shape, finite))
        )
    return Predictions.joined(parts)


def outvoted(truth: Tensor, labels: Tensor, k: int, setting: str = "knn.k") -> str | None:
    """A warning, if another class can have over twice the votes that all items of an asked class have."""
    classes, counts = labels.cpu().unique(return_counts=True)
    asked = torch.isin(classes, truth.cpu())
    k, most = min(k, len(labels)), int(counts.max())
    rare = asked & (2 * counts < (k - counts).clamp(max=most))
    if not rare.any():
        return None
    count, label = min(zip(counts[rare].tolist(), classes[rare].tolist(), strict=True))
    return (
        f"kNN can hardly predict {int(rare.sum())} of its {len(classes)} classes: {k} neighbours vote, and the bank "
        f"holds only {count} of class {label}. Set {setting}={2 * count - 1} or less."
    )


def _comparable(features: Tensor) -> bool:
    """A length that overflows would turn a row into zeros, which tie with everything."""
    wide = torch.promote_types(features.dtype, torch.float32)
    return all(
        torch.linalg.vector_norm(block.to(wide), dim=1).isfinite().all()
        for block in features.split(BANK_BLOCK)
    )


def neighbours(queries: Tensor, bank: Tensor, k: int, own: Places | None = None) -> tuple[Tensor, Tensor]:
    """The similarities and bank rows of each query's nearest items, nearest first.

    With `own`, a bank item that is the query itself gets no weight.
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
                    asked = own[0][index * QUERY_BLOCK :][: len(block), None].to(block.device)
                    held = own[1][start : start + BANK_BLOCK].to(block.device)
                    similarity.masked_fill_(asked == held, -torch.inf)
                values, found = similarity.topk(min(k, len(items)), dim=1, sorted=False)
                values, found = (
                    torch.cat([best[index], values], 1),
                    torch.cat([rows[index], found + start], 1),
                )
                best[index], order = values.topk(min(k, values.shape[1]), dim=1)
                rows[index] = found.gather(1, order)
    return torch.cat(best), torch.cat(rows)


def vote(similarity: Tensor, rows: Tensor, labels: Tensor, temperature: float) -> Tensor:
    classes, blocks = _votes(similarity, rows, labels, temperature)
    return torch.cat([classes[votes.argmax(dim=1)] for votes in blocks]).to(similarity.device)


def _votes(
    similarity: Tensor, rows: Tensor, labels: Tensor, temperature: float
) -> tuple[Tensor, Iterator[Tensor]]:
    """The bank's classes, and their votes (queries, classes) for one block of queries after another."""
    check_positive("temperature", temperature)
    if labels.ndim != 1 or (rows.numel() and int(rows.max()) >= len(labels)):
        raise SetupError(f"Labels of shape {tuple(labels.shape)}: give one for each item of the bank.")
    # On the CPU the sums have a fixed order. Subtracting the top similarity keeps the weights from overflowing.
    classes, numbers = labels.cpu().unique(return_inverse=True)

    def count(values: Tensor, found: Tensor) -> Tensor:
        weights = ((values.double() - values[:, :1]) / temperature).exp()
        return weights.new_zeros(len(found), len(classes)).scatter_add_(1, numbers[found], weights)

    return classes, map(count, similarity.cpu().split(QUERY_BLOCK), rows.cpu().split(QUERY_BLOCK))
