"""Random views of a whole batch at once, on the device that holds it."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from flight.core.tracing import clamped_
from flight.data.augment import colour, geometry
from flight.errors import SetupError, check_count, check_positive, check_range

BLUR_SIGMAS = (0.1, 2.0)


@dataclass(frozen=True, kw_only=True)
class Augment:
    """Makes one random view of a whole batch of images, on the device that holds it.

    Call it on floats from 0 to 1 of shape (batch, 1 or 3, height, width). The defaults are SimCLR's for small images,
    as FedU and FedEMA use them. The steps run in the order of the arguments, and match torchvision's. Every image
    gets its own draws, the order of the four jitter operations included, from torch's global generator for the
    batch's device. The input is never changed, and with every step off it is returned as it is.

    Args:
        crop_min: The least share of the area that a random crop keeps before it is resized. With 1 nothing is
            cropped.
        crop_aspect: The crop's width over its height lies between this and its inverse.
        flip: The probability of a horizontal flip.
        pad: The black pixels that are added on each side, before a random crop of the old size.
        pad_probability: The probability that an image is shifted in that way.
        rotation: The largest rotation in degrees, either way.
        jitter: The probability that brightness, contrast, saturation and hue are all varied.
        brightness: The brightness is then multiplied by a factor within this distance of 1.
        contrast: The contrast is then multiplied by a factor within this distance of 1.
        saturation: The saturation is then multiplied by a factor within this distance of 1.
        hue: The hue is then shifted by up to this share of the colour circle, which is at most 0.5.
        greyscale: The probability that a colour image is turned grey.
        blur: The probability of a Gaussian blur.
    """

    fastest_loop = "graph"

    crop_min: float = 0.08
    crop_aspect: float = 4 / 3
    flip: float = 0.5
    pad: int = 0
    pad_probability: float = 1.0
    rotation: float = 0.0
    jitter: float = 0.8
    brightness: float = 0.8
    contrast: float = 0.8
    saturation: float = 0.8
    hue: float = 0.2
    greyscale: float = 0.2
    blur: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, bool):
                raise SetupError(f"augment.{name}={value}: use a number.")
        for name in ("crop_min", "flip", "pad_probability", "jitter", "greyscale", "blur"):
            check_range(f"augment.{name}", getattr(self, name), 0, 1)
        for name in ("brightness", "contrast", "saturation"):
            check_range(f"augment.{name}", getattr(self, name), 0)
        check_positive("augment.crop_min", self.crop_min)
        check_range("augment.crop_aspect", self.crop_aspect, 1)
        check_count("augment.pad", self.pad, least=0)
        check_range("augment.rotation", self.rotation, 0, 180)
        check_range("augment.hue", self.hue, 0, 0.5)

    def __call__(self, images: Tensor) -> Tensor:
        """Return one random view of each image, in the same shape and type.

        Args:
            images: Floats from 0 to 1, of shape (batch, 1 or 3, height, width).
        """
        steps = (self.flip, self.pad, self.rotation, self.jitter, self.greyscale, self.blur)
        if self.crop_min == 1 and not any(steps):
            return images
        if images.ndim != 4 or images.shape[1] not in (1, 3) or not images.is_floating_point():
            raise SetupError(
                f"Augment got {images.dtype} of shape {tuple(images.shape)}: "
                "give floats in [0, 1] of shape (batch, 1 or 3, height, width)."
            )
        # Half precision cannot tell neighbouring pixel positions apart.
        kind = images.device.type
        casts = torch.compiler.is_compiling() or torch.amp.is_autocast_available(kind)
        with torch.autocast(kind, enabled=False) if casts else nullcontext():
            view = self._recolour(self._move(images.detach().float().contiguous()))
        return clamped_(view, 0, 1).to(images.dtype)

    def _move(self, images: Tensor) -> Tensor:
        """The spatial steps. The result is a new tensor, which later steps may overwrite."""
        flipped = _uniform(images) < self.flip
        if self.crop_min < 1:
            boxes = geometry.draw_boxes(images, self.crop_min, self.crop_aspect)
            images = geometry.resized_crop(images, boxes, flipped)
        else:
            images = colour.apply_where(flipped, lambda chosen: chosen.flip(3), images.clone())
        if self.pad:
            offsets = torch.randint(2 * self.pad + 1, (len(images), 2), device=images.device)
            offsets = offsets.where(_uniform(images, 1) < self.pad_probability, self.pad)
            images = geometry.shift(images, offsets, self.pad)
        if self.rotation:
            images = geometry.rotate(images, _between(-self.rotation, self.rotation, images))
        return images

    def _recolour(self, images: Tensor) -> Tensor:
        if self.jitter:
            strengths = (self.brightness, self.contrast, self.saturation)
            chosen = _uniform(images) < self.jitter
            factors = [_between(max(0, 1 - most), 1 + most, images).where(chosen, 1) for most in strengths]
            factors.append(_between(-self.hue, self.hue, images).where(chosen, 0))
            order = _uniform(images, 4).argsort(dim=1)
            images = colour.jitter(images, torch.stack(factors, dim=1), order, hue=self.hue > 0)
        if self.greyscale and images.shape[1] == 3:
            images = colour.apply_where(_uniform(images) < self.greyscale, colour.to_grey, images)
        if self.blur:
            chosen = _uniform(images) < self.blur
            images = colour.apply_where(chosen, geometry.blur, images, _between(*BLUR_SIGMAS, images))
        return images


def _uniform(images: Tensor, *shape: int) -> Tensor:
    return torch.rand(len(images), *shape, device=images.device, dtype=torch.float32)


def _between(low: float, high: float, images: Tensor) -> Tensor:
    return images.new_empty(len(images)).uniform_(low, high)
