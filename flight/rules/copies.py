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


def worth_keeping(
    tensors: Mapping[str, Tensor], received: Mapping[str, Tensor], model: nn.Module
) -> dict[str, Tensor]:
    """Those of a module's tensors that a client's state should hold. Its next visit brings the others anyway.

    Frozen parameters that are as received would waste the disk, and a mask's infinities would count as divergence.
    """
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    known = received.keys() & tensors.keys()
    unchanged = {name for name in known & frozen if torch.equal(tensors[name], received[name])}
    masks = (
        set() if all_finite(tensors.values()) else {name for name in known if not is_finite(received[name])}
    )
    return {
        name: tensor.detach()
        for name, tensor in tensors.items()
        if name not in unchanged and name not in masks
    }


def bytes_to_keep(model: nn.Module) -> int:
    trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
    return sum(tensor.nbytes for tensor in (*trained, *model.buffers()))
