"""The quadratic pull on a client's parameters that FedProx, FedDyn and Ditto share."""

import torch
from torch import Tensor, nn

from flight.core.visit import Visit
from flight.errors import SetupError


class Pull:
    """The gradient of (strength / 2) ‖θ − anchor‖² in one visit. `anchor` is laid out like `Weights.flat`.

    It is added in place, which costs a fraction of a pass through autograd.
    """

    def __init__(self, owner: str, strength: float, anchor: Tensor, model: nn.Module, visit: Visit) -> None:
        self.strength = strength
        self._keys = {name: f"{owner}/{name}" for name in visit.weights.layout.names}
        visit.vary(strength)
        views = visit.weights.unflatten(anchor)
        for name, parameter in visit.trained_parameters(model):
            torch.mul(views[name], strength, out=visit.buffer(self._keys[name], like=parameter))

    def add_to_gradients(self, model: nn.Module, visit: Visit) -> None:
        parameters: list[Tensor] = []
        gradients, scaled_anchors = [], []
        for name, parameter in visit.trained_parameters(model):
            assert parameter.grad is not None
            if parameter.grad.is_sparse:
                raise SetupError(
                    f"{name} has a sparse gradient, but the penalty of FedProx, FedDyn and Ditto is dense. "
                    "Build its layer with sparse=False."
                )
            parameters.append(parameter)
            gradients.append(parameter.grad)
            scaled_anchors.append(visit.buffers[self._keys[name]])
        if parameters:
            # Two sums need no temporary, and round no worse than an error in the anchor's last bit would.
            torch._foreach_add_(gradients, parameters, alpha=self.strength)
            torch._foreach_sub_(gradients, scaled_anchors)
