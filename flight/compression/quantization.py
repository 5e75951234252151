"""Stochastic quantisation (Suresh et al., 2017)."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from flight.compression.base import Compressor
from flight.core import Round, Update
from flight.errors import SetupError, check_count, check_range


def quantize(tensor: Tensor, bits: int, uniforms: Tensor) -> Tensor:
    """Round each value at random to one of a few even levels between the tensor's extremes, without bias.

    Args:
        tensor: The values to round.
        bits: The bits for each value, from 1 to 16, which give 2^`bits` levels.
        uniforms: Draws from [0, 1) in the shape of `tensor`. A value is rounded up if its draw is below its share of
            the way to the next level.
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
    """A callback that compresses uploads by rounding each delta at random to a few levels (Suresh et al., 2017).

    A client sends each parameter tensor of its delta as its two extremes and a few bits for each value. Downloads and
    buffers are not compressed.

    Args:
        bits: The bits for each value, from 1 to 16.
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
