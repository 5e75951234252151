"""The contrastive loss, and the clients that it compares with."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def partners(
    ranking: Sequence[int], k: int, cap: int, present: Collection[int]
) -> tuple[list[int], list[int]]:
    """The positives and the negatives of the client that heads `ranking`, among those `present`.

    They are the nearest `cap` others in its circle of `k`, and the farthest `cap` outside it.
    """
    inside = [client for client in ranking[1:k] if client in present]
    outside = [client for client in ranking[k:] if client in present]
    return inside[:cap], outside[-cap:]


def contrastive_loss(live: Tensor, positive: Tensor, negatives: Tensor, temperature: float) -> Tensor:
    """Tell the positives' mean representation of each item from every negative's.

    `live` and `positive` are (items, width) and `negatives` is (clients, items, width). Only `live` gets
    a gradient. Without negatives the loss is 0.
    """
    with torch.autocast(live.device.type, enabled=False):
        live = live.to(torch.promote_types(live.dtype, torch.float32))
        others = torch.cat([positive[None], negatives]).detach().to(live)
        logits = F.cosine_similarity(live[None], others, dim=2) / temperature
        return (logits.logsumexp(dim=0) - logits[0]).mean()
