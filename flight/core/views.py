"""Applies an augmentation to a batch so that every image gets its own draws."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from flight.errors import SetupError

# torchvision's transforms that treat a batch rightly. Any other draws once for all that it is given.
_FOR_BATCHES = """CenterCrop ConvertImageDtype GaussianNoise Grayscale Identity Lambda LinearTransformation Normalize
Pad Resize RGB ToDtype ToImage ToPureTensor""".split()


def augmented(augment: Callable[[Tensor], Tensor] | None, images: Tensor) -> Tensor:
    """One view of a batch. torchvision's random transforms get one image at a time, and all else gets the batch."""
    if augment is None:
        return images
    if not draws_once(augment):
        return augment(images)
    if not _is_chain(augment):
        return _one_by_one([augment], images)
    leaves = _leaves(augment)
    if any(type(step).__name__ == "ToPILImage" for step in leaves):  # which no batch can pass
        return _one_by_one(leaves, images, bare=True)
    for single, steps in groupby(leaves, _torchvisions):
        images = (_one_by_one if single else _through)(list(steps), images)
    return images


def draws_once(augment: Any) -> bool:
    """Whether it is, or is composed of, a torchvision transform that would give a whole batch one draw."""
    if _is_chain(augment):
        return any(map(draws_once, _leaves(augment)))
    return _name(type(augment)) not in (None, *_FOR_BATCHES)  # type: ignore[arg-type]


@cache
def _name(kind: type) -> str | None:
    """That of the nearest class of torchvision's transforms from which a class derives."""
    return next((c.__name__ for c in kind.__mro__ if c.__module__.startswith("torchvision.transforms")), None)


def _torchvisions(step: Any) -> bool:
    return _name(type(step)) not in (None, "Lambda")  # type: ignore[arg-type]


def _is_chain(step: Any) -> bool:
    """Whether it does nothing but call its steps in turn."""
    kind = type(step)
    if isinstance(step, nn.Sequential):
        return kind.forward is nn.Sequential.forward
    return kind.__name__ == "Compose" and kind.__module__.startswith("torchvision.")


def _leaves(step: Any) -> list[Any]:
    if not _is_chain(step):
        return [step]
    return [leaf for inner in getattr(step, "transforms", step) for leaf in _leaves(inner)]


def _through(steps: Sequence[Any], images: Any) -> Any:
    for step in steps:
        images = step(images)
    return images


def _one_by_one(steps: Sequence[Any], images: Tensor, bare: bool = False) -> Tensor:
    """Each image passes as a batch of one, since a step may hold a function that needs a batch, or else `bare`."""
    views = [_through(steps, image)[None] if bare else _through(steps, image[None]) for image in images]
    if len({view.shape for view in views}) > 1:
        raise SetupError(
            "augment gives the images of a batch different sizes. End it with a Resize or a crop."
        )
    return torch.cat(views)
