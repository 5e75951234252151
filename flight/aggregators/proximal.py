"""The quadratic pull on a client's parameters that FedProx and FedDyn share."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from flight.core import Visit
from flight.errors import SetupError


@dataclass
class Pull:
    """The gradient of (strength / 2) ‖θ − anchor‖² in one visit. `anchor` is laid out like `Weights.flat`.

    It is added in place, which costs a fraction of a pass through autograd.
    """

    strength: float
    anchor: Tensor
    #: Names of the parameters that an optimiser has stepped under this pull.
    reached: set[str] = field(default_factory=set)
    _groups: dict[int, tuple[list[Tensor], list[Tensor]]] = field(default_factory=dict)

    def add_to_gradients(self, model: nn.Module, visit: Visit) -> None:
        named = list(visit.trained_parameters(model))
        if not named:
            return
        if id(visit.stepping) not in self._groups:
            self._groups[id(visit.stepping)] = self._group(named, visit)
        parameters, scaled_anchors = self._groups[id(visit.stepping)]
        gradients = [parameter.grad for _, parameter in named if parameter.grad is not None]
        # Two sums need no temporary, and round no worse than an error in the anchor's last bit would.
        torch._foreach_add_(gradients, parameters, alpha=self.strength)
        torch._foreach_sub_(gradients, scaled_anchors)

    def _group(
        self, named: list[tuple[str, nn.Parameter]], visit: Visit
    ) -> tuple[list[Tensor], list[Tensor]]:
        """One optimiser's parameters, and their scaled anchors in the same type and memory format."""
        views, anchors = visit.weights.unflatten(self.anchor), []
        for name, parameter in named:
            if parameter.grad is not None and parameter.grad.is_sparse:
                raise SetupError(
                    f"{name} has a sparse gradient, but the penalty of FedProx and FedDyn is dense. "
                    "Build its layer with sparse=False."
                )
            anchors.append(torch.mul(views[name], self.strength, out=torch.empty_like(parameter)))
            self.reached.add(name)
        return [parameter for _, parameter in named], anchors
