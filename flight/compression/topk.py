"""Top-k sparsification with error feedback (Stich et al., 2018)."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from flight.compression.base import Compressor
from flight.core import Plan, Round, Update
from flight.errors import SetupError, check_count, check_flag, check_positive, check_range

RESIDUAL = "top_k_residual"  # in a client's state: what it has not sent yet
_INDEX_BYTES = 4
_SLACK = 1 + 1e-12  # so that 0.29 of 100 entries are 29


def top_k(vector: Tensor, k: int) -> Tensor:
    """Keep the entries of a vector that are largest in magnitude, and set the rest to zero.

    Args:
        vector: A tensor of one dimension, which is not changed.
        k: The number of entries to keep. Ties go to the first.
    """
    check_count("k", k, least=0)
    if vector.dim() != 1:
        raise SetupError(f"top_k got the shape {tuple(vector.shape)}: flatten it to one dimension.")
    if not 0 < k < len(vector):
        return vector.clone() if k else torch.zeros_like(vector)
    sizes = vector.abs().nan_to_num(math.inf, math.inf)
    least = sizes.topk(k, sorted=False).values.min()
    above, tied = sizes > least, sizes == least
    return torch.where(above | (tied & (tied.cumsum(0) <= k - above.sum())), vector, 0)


class TopK(Compressor):
    """A callback that compresses uploads by sending only the largest entries of each delta (Stich et al., 2018).

    They are chosen over the whole flat delta, and each costs its value and a 4-byte index. Downloads and buffers are
    not compressed.

    Args:
        fraction: The share of the entries that is sent. Their number is rounded down, but is at least one.
        error_feedback: Whether the client keeps what it did not send, and adds that to its next delta.
    """

    def __init__(self, fraction: float = 0.01, error_feedback: bool = True) -> None:
        check_positive("compression.fraction", fraction)
        check_range("compression.fraction", fraction, 0, 1)
        check_flag("compression.error_feedback", error_feedback)
        self.fraction, self.error_feedback = fraction, error_feedback

    def state_bytes(self, plan: Plan) -> int:
        return plan.initial.flat.nbytes * self.error_feedback

    def compress(self, update: Update, round: Round) -> Update:
        owed, state = update.delta, update.state
        if RESIDUAL in state:
            owed = owed + state[RESIDUAL].to(owed)
        k = max(1, math.floor(self.fraction * len(owed) * _SLACK))
        sent = top_k(owed, k)
        if self.error_feedback:
            state = {**state, RESIDUAL: owed - sent}
        return replace(update, delta=sent, state=state, nbytes=k * (sent.itemsize + _INDEX_BYTES))
