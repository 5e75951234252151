"""Stochastic quantisation (Suresh et al., 2017)."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from flight.compression.base import Compressor
from flight.core import Round, Update
from flight.errors import SetupError, check_count, check_range


def quantize(tensor: Tensor, bits: int, uniforms: Tensor) -> Tensor:
    """Round each value to one of 2^`bits` even levels between the extremes of `tensor`, so that its mean is right.

    A value is rounded up if its entry of `uniforms`, from [0, 1), is below its share of the way to the next level.
    """
    _check_bits("bits", bits)
    if uniforms.shape != tensor.shape:
        raise SetupError(
            f"uniforms has the shape {tuple(uniforms.shape)}: give one for each value, {tuple(tensor.shape)}."
        )
    if not tensor.numel():
        return tensor.clone()
    values, last = (tensor.cpu() if tensor.is_mps else tensor).double(), 2**bits - 1
    low, high = values.aminmax()
    gap = (high - low) / last
    place = ((values - low) / torch.where(gap > 0, gap, 1)).clamp(max=last)
    below = place.floor()
    return (low + gap * (below + (uniforms.to(values.device) < place - below))).to(tensor)


class Quantize(Compressor):
    """A client sends each parameter tensor of its delta as its two extremes and `bits` for each value.

    Args:
        bits: From 1 to 16.
    """

    def __init__(self, bits: int = 8) -> None:
        _check_bits("compression.bits", bits)
        self.bits = int(bits)

    def compress(self, update: Update, round: Round) -> Update:
        delta, sizes = update.delta, round.weights.layout.sizes
        uniforms = torch.from_numpy(round.rng("quantize", update.client).random(len(delta)))
        pairs = zip(delta.split(sizes), uniforms.split(sizes), strict=True)
        decoded = torch.cat([quantize(values, self.bits, draws) for values, draws in pairs])
        cost = sum(math.ceil(self.bits * size / 8) + 2 * delta.itemsize for size in sizes)
        return replace(update, delta=decoded, nbytes=cost)


def _check_bits(name: str, bits: int) -> None:
    check_count(name, bits)
    check_range(name, bits, 1, 16)
