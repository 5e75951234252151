"""Colour operations on batches (batch, channels, height, width) in [0, 1], with parameters per image."""

from collections.abc import Callable

import torch
from torch import Tensor

from flight.core.tracing import clamped_, is_readable

BRIGHTNESS, CONTRAST, SATURATION, HUE = range(4)
LUMA = (0.2989, 0.587, 0.114)


def jitter(images: Tensor, factors: Tensor, order: Tensor, hue: bool = True) -> Tensor:
    """torchvision's `ColorJitter` with given draws. It may overwrite `images`.

    `factors` (batch, 4) holds brightness, contrast, saturation and hue. Each row of `order` (batch, 4)
    lists those four operations as they are to be applied.

    The first three are all blends of the image, its grey and its mean grey, so one pass serves a
    batch in which every image is at a different one. The hue turns fall between the three passes.
    """
    coloured = images.shape[1] == 3
    hue_at = (order == HUE).byte().argmax(dim=1)
    steps = torch.arange(3, device=images.device)
    blends = order.gather(1, steps + (steps >= hue_at[:, None]))
    own = factors.gather(1, blends)
    if not coloured:
        own = own.where(blends != SATURATION, 1)
    own, of_mean, of_grey = (
        weights.T[:, :, None, None, None]
        for weights in (own, (1 - own) * (blends == CONTRAST), (1 - own) * (blends == SATURATION))
    )
    hue_at = hue_at.where(factors[:, HUE] != 0, -1)
    for step in range(4):
        if hue and coloured:
            images = apply_where(hue_at == step, turn_hue, images, factors[:, HUE])
        if step < 3:
            grey = to_grey(images)
            mean = grey.mean(dim=(2, 3), keepdim=True)
            rest = (grey * of_grey[step]).add_(mean * of_mean[step])
            images = clamped_(images.mul_(own[step]).add_(rest), 0, 1)
    return images


def to_grey(images: Tensor) -> Tensor:
    """Luma, as one channel."""
    if images.shape[1] == 1:
        return images
    red, green, blue = images.split(1, dim=1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def turn_hue(images: Tensor, turns: Tensor) -> Tensor:
    """Add `turns` (batch,) of the HSV colour wheel, without the branches of a trip through HSV."""
    red, green, blue = images.split(1, dim=1)
    low = torch.minimum(torch.minimum(red, green), blue)
    chroma = torch.maximum(torch.maximum(red, green), blue).sub_(low)
    # In sixths of a turn from red: up to 3 by way of green, down to -3 by way of blue.
    hue = (green + blue).sub_(red).sub_(low).div_(chroma.clamp(min=1e-12)).add_(1).copysign(green - blue)
    primaries = 2 * torch.arange(3, device=images.device)
    offsets = (6 * turns[:, None] - primaries + 3).remainder(6) - 3
    # A channel is full within one sixth of its primary and empty beyond two.
    levels = clamped_((hue + offsets[:, :, None, None]).abs_().sub_(3).abs_().sub_(1), 0, 1)
    return levels.mul_(chroma).add_(low)


def apply_where(chosen: Tensor, operation: Callable[..., Tensor], images: Tensor, *values: Tensor) -> Tensor:
    """Apply `operation(images, *values)` to the chosen images. It may overwrite `images`."""
    if not is_readable(chosen):
        return torch.where(chosen[:, None, None, None], operation(images, *values), images)
    rows = chosen.nonzero()[:, 0]
    if len(rows):
        changed = operation(*(tensor.index_select(0, rows) for tensor in (images, *values)))
        images.index_copy_(0, rows, changed.expand(-1, *images.shape[1:]))
    return images
