"""What a backbone that was loaded from a run remembers of that run, inside whatever module it is put."""

from typing import NamedTuple

import numpy as np
from torch import nn

_ATTRIBUTE = "_lineage"


class Lineage(NamedTuple):
    """`trained_on` holds the keys of the run's training images as seen.json does, and `shape` is theirs."""

    run: str
    trained_on: bytes
    shape: tuple[int, ...]

    @property
    def keys(self) -> np.ndarray:
        return np.frombuffer(self.trained_on, np.uint64)


def remember(backbone: nn.Module, lineage: Lineage) -> None:
    vars(backbone)[_ATTRIBUTE] = lineage


def lineages(model: object) -> dict[nn.Module, Lineage]:
    """The parts of a module that came from a run."""
    parts = model.modules() if isinstance(model, nn.Module) else ()
    return {part: vars(part)[_ATTRIBUTE] for part in parts if _ATTRIBUTE in vars(part)}


def wake(model: nn.Module) -> None:
    """Such parts are loaded in evaluation mode, which must not keep their statistics from learning."""
    for part in lineages(model):
        if any(parameter.requires_grad for parameter in part.parameters()):
            part.train()
