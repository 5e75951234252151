"""The synthetic probe set: items that all clients represent, so that their models can be compared."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from flight.aggregators.atc.needs import CompletesProbe
from flight.core import Run
from flight.core.contracts import offers
from flight.core.weights import named_tensors


def padded_alike(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors with zeros appended, so that they agree in every dimension but the first."""
    shape = np.max([tensor.shape[1:] for tensor in tensors], axis=0)
    missing = [(shape - tensor.shape[1:])[::-1].tolist() for tensor in tensors]
    return [
        F.pad(tensor, [side for count in counts for side in (0, count)]) if any(counts) else tensor
        for tensor, counts in zip(tensors, missing, strict=True)
    ]


def blend(sources: Iterable[Tensor], primary: Tensor, clients: int, share: float) -> Tensor:
    """Item m is `share` of client `primary[m]`'s item m, and equal parts of every other client's.

    `sources` yields one (items, ...) tensor for each client in order of id; only one is held at a time.
    """
    total: Tensor | None = None
    for client, source in enumerate(sources):
        weights = torch.where(primary == client, share, (1 - share) / (clients - 1))
        part = source.cpu().float() * weights.view(-1, *[1] * (source.ndim - 1))
        total = part if total is None else torch.add(*padded_alike([total, part]))
    assert total is not None
    return total


@torch.no_grad()
def complete(blended: Tensor, run: Run) -> list[Tensor]:
    """The probe set's columns: the blend alone, or what `complete_probe` makes of it.

    That method runs on the plain mean of the clients' shared parameters.
    """
    plan = run.plan
    if not offers(plan.model, CompletesProbe):
        return [blended]
    first = plan.aggregator.weights_for(0, run)
    total = first.flat.clone()
    for client in range(1, plan.clients):
        total += plan.aggregator.weights_for(client, run).flat
    model: Any = plan.new_model(0).to(run.device).eval()
    tensors = named_tensors(model)
    for name, value in first.unflatten(total / plan.clients).items():
        tensors[name].copy_(value)
    parts = [
        [column.cpu() for column in model.complete_probe(items.to(run.device))]
        for items in blended.split(plan.local.batch_size)
    ]
    return [torch.cat(column) for column in zip(*parts, strict=True)]
