"""Two views of a batch: `Augment` against torchvision on one PIL image at a time.

python benchmarks/augmentation.py
"""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torchvision import transforms

from flight.data import Augment

BATCH = 128
SIDE = 32


def pil_pipeline(side: int, recipe: Augment | None = None) -> Callable[[Image.Image], Tensor]:
    """The torchvision pipeline that matches `recipe`, by default the standard one."""
    recipe = recipe or Augment()
    if recipe.pad or recipe.rotation or recipe.blur or recipe.crop_min == 1:
        raise ValueError("The baseline has a resized crop, a flip, colour jitter and greyscale only.")
    jitter = transforms.ColorJitter(recipe.brightness, recipe.contrast, recipe.saturation, recipe.hue)
    return transforms.Compose(
        [
            transforms.RandomResizedCrop(
                side, (recipe.crop_min, 1), (1 / recipe.crop_aspect, recipe.crop_aspect)
            ),
            transforms.RandomHorizontalFlip(recipe.flip),
            transforms.RandomApply([jitter], recipe.jitter),
            transforms.RandomGrayscale(recipe.greyscale),
            transforms.ToTensor(),
        ]
    )


def to_pil(images: Tensor) -> list[Image.Image]:
    """A float batch (batch, channels, height, width) in [0, 1] as PIL images."""
    return [transforms.functional.to_pil_image(image) for image in images.mul(255).round().byte()]


def pil_views(images: Sequence[Image.Image], recipe: Augment | None = None) -> tuple[Tensor, Tensor]:
    """Two batches of views, made one image at a time."""
    view = pil_pipeline(images[0].width, recipe)
    return torch.stack([view(image) for image in images]), torch.stack([view(image) for image in images])


def measure(repeats: int = 9) -> list[dict[str, object]]:
    """Median CPU time on one thread, over interleaved repeats."""
    batch = F.interpolate(torch.rand(BATCH, 3, 8, 8), size=SIDE, mode="bilinear")
    pictures, augment = to_pil(batch), Augment()
    ways = (lambda: (augment(batch), augment(batch)), lambda: pil_views(pictures))
    seconds: tuple[list[float], list[float]] = ([], [])
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for _ in range(1 + repeats):
            for way, times in zip(ways, seconds, strict=True):
                start = time.process_time()
                way()
                times.append(time.process_time() - start)
    finally:
        torch.set_num_threads(threads)
    ours, theirs = (statistics.median(times[1:]) for times in seconds)
    rates = f"{BATCH / ours:,.0f} against {BATCH / theirs:,.0f} images/s"
    return [
        {
            "work": f"Two views of {BATCH} images of {SIDE} px",
            "measured": f"{theirs / ours:.1f} times as fast as torchvision on PIL ({rates})",
        }
    ]


if __name__ == "__main__":
    for row in measure():
        print("{work}: {measured}".format(**row))
