"""Spatial operations on batches (batch, channels, height, width), with one parameter per image."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from flight.core.tracing import clamped_

CROP_ATTEMPTS = 10
# Up to this side, two small matrix products resample an image faster than `grid_sample` does.
MATRIX_SIDE = 128


def draw_boxes(images: Tensor, min_area: float, aspect: float) -> Tensor:
    """Whole-pixel boxes (batch, 4) of top, left, height and width, distributed as `RandomResizedCrop`'s."""
    count, _, height, width = images.shape
    draws = torch.rand(3, count, CROP_ATTEMPTS, device=images.device, dtype=torch.float32)
    areas = (draws[0] * (1 - min_area) + min_area) * (height * width)
    ratios = ((draws[1] * 2 - 1) * math.log(aspect)).exp()
    heights, widths = (areas / ratios).sqrt().round(), (areas * ratios).sqrt().round()
    fits = (heights >= 1) & (heights <= height) & (widths >= 1) & (widths <= width)
    first = fits.byte().argmax(dim=1, keepdim=True)
    found = fits.any(dim=1)
    heights = heights.gather(1, first)[:, 0].where(found, min(height, round(width * aspect)))
    widths = widths.gather(1, first)[:, 0].where(found, min(width, round(height * aspect)))
    tops = (draws[2, :, 0] * (height - heights + 1)).where(found, (height - heights) / 2).floor()
    lefts = (draws[2, :, 1] * (width - widths + 1)).where(found, (width - widths) / 2).floor()
    return torch.stack([tops, lefts, heights, widths], dim=1)


def resized_crop(images: Tensor, boxes: Tensor, flipped: Tensor) -> Tensor:
    """Stretch each box bilinearly over its whole image, and mirror it where `flipped`."""
    count, channels, height, width = images.shape
    ys = _sources(boxes[:, 0:1], boxes[:, 2:3], height)
    xs = _sources(boxes[:, 1:2], boxes[:, 3:4], width)
    xs = torch.where(flipped[:, None], xs.flip(1), xs)
    if max(height, width) > MATRIX_SIDE:
        xs, ys = (2 * xs + 1) / width - 1, (2 * ys + 1) / height - 1
        grid = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), dim=3)
        # MPS lacks "border" in older torch. No point lies outside the image, so the two differ only by rounding.
        padding = "zeros" if images.is_mps else "border"
        return F.grid_sample(images, grid, padding_mode=padding, align_corners=False)
    across = _tent(xs[:, None, :] - _steps(width, images)[:, None])
    down = _tent(ys[:, :, None] - _steps(height, images))
    wide = torch.bmm(images.reshape(count, channels * height, width), across)
    return down[:, None] @ wide.view(images.shape)


def shift(images: Tensor, offsets: Tensor, pad: int) -> Tensor:
    """Pad with `pad` black pixels, then cut the old size out at `offsets` (batch, 2) of top and left."""
    count, _, height, width = images.shape
    windows = F.pad(images, [pad] * 4).unfold(2, height, 1).unfold(3, width, 1)
    return windows[torch.arange(count, device=images.device), :, offsets[:, 0], offsets[:, 1]]


def rotate(images: Tensor, degrees: Tensor) -> Tensor:
    """Turn anticlockwise about the centre, bilinearly, leaving black corners."""
    _, _, height, width = images.shape
    angles = degrees.deg2rad()[:, None, None]
    cos, sin = angles.cos(), angles.sin()
    xs = 2 * _steps(width, images) + 1 - width
    ys = 2 * _steps(height, images)[:, None] + 1 - height
    grid = torch.stack([(cos * xs - sin * ys) / width, (sin * xs + cos * ys) / height], dim=3)
    return F.grid_sample(images, grid, align_corners=False)


def blur(images: Tensor, sigmas: Tensor) -> Tensor:
    """Gaussian blur with reflected edges. The kernel spans a tenth of the side: 3 at 32 px, 23 at 224."""
    count, channels, height, width = images.shape
    side = min(height, width)
    radius = min(max(1, side // 20), side - 1)
    kernels = (-0.5 * ((_steps(2 * radius + 1, images) - radius) / sigmas[:, None]) ** 2).softmax(dim=1)
    kernels = kernels[:, None].expand(-1, channels, -1).reshape(count * channels, 1, -1)
    planes = F.pad(images, [radius] * 4, mode="reflect").flatten(0, 1)[None]
    planes = F.conv2d(planes, kernels[:, :, None, :], groups=count * channels)
    return F.conv2d(planes, kernels[:, :, :, None], groups=count * channels).reshape(images.shape)


def _steps(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device, dtype=like.dtype)


def _sources(starts: Tensor, lengths: Tensor, size: int) -> Tensor:
    """Where along one axis each output pixel reads. Nothing outside the box bleeds in."""
    centres = (_steps(size, starts) + 0.5) * (lengths / size) - 0.5
    return torch.minimum(clamped_(centres, 0), lengths - 1) + starts


def _tent(distances: Tensor) -> Tensor:
    return clamped_(distances.abs_().neg_().add_(1), 0)
