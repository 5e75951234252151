"""Notices a layer that a module thaws once, in one epoch of the run, and that the next visit finds frozen."""

import warnings

from torch import nn


class Thawing:
    """Follows one module's parameters from round to round."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._parameters = model, dict(model.named_parameters())
        self._frozen = {name: 0 for name, each in self._parameters.items() if not each.requires_grad}
        self._thawed: dict[str, int] = {}  # like `_frozen`, by the first round that ended so

    def note(self, round: int) -> None:
        """Call it when a visit's training is over."""
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                if self._frozen.get(name, round) < round:
                    self._thawed.setdefault(name, round)
            elif self._thawed.get(name, round) < round:
                self._parameters = {}
                warnings.warn(
                    f"{type(self._model).__name__} thawed {name} in round {self._thawed[name]}, and it is frozen "
                    "again, since each visit starts from the module as it was built. If it should go on training, "
                    "test `current_epoch >= n` instead of `current_epoch == n`.",
                    stacklevel=1,
                )
                return
            else:
                self._frozen.setdefault(name, round)
