"""A model that a rule keeps beside the one that the client trains."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flight.core.finite import all_finite, is_finite
from flight.core.rule import overrides
from flight.core.weights import named_tensors


class Copy(NamedTuple):
    """A module's tensors by name, and its layers' extra state by path."""

    tensors: dict[str, Tensor]
    extra: dict[str, Any]

    @classmethod
    def of(cls, model: nn.Module) -> "Copy":
        layers = (item for item in model.named_modules() if overrides(item[1], nn.Module, "get_extra_state"))
        return cls(
            {name: tensor.detach().clone() for name, tensor in named_tensors(model).items()},
            {path: deepcopy(layer.get_extra_state()) for path, layer in layers},
        )

    @torch.no_grad()
    def load_into(self, model: nn.Module) -> None:
        for name, tensor in named_tensors(model).items():
            if name in self.tensors and self.tensors[name].shape == tensor.shape:  # a cache may have grown
                tensor.copy_(self.tensors[name])
        for path, state in self.extra.items():
            model.get_submodule(path).set_extra_state(deepcopy(state))


def without_masks(tensors: Mapping[str, Tensor], received: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Leave out what held infinities from the start. In a client's state it would count as divergence."""
    if all_finite(tensors.values()):
        return dict(tensors)
    return {name: t for name, t in tensors.items() if name not in received or is_finite(received[name])}
