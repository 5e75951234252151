"""Finds the layer that a rule calls the head."""

from torch import nn

from flight.core.sharing import tensors_under
from flight.errors import SetupError, nearest


def find_head(model: nn.Module, path: str, key: str) -> nn.Module:
    """The layer at a whole module path, which the user gave as the setting `key`."""
    layers = {name: layer for name, layer in model.named_modules(remove_duplicate=False) if name}
    if path not in layers:
        known = ", ".join(name for name, _ in model.named_children()) or "none"
        raise SetupError(
            f"{key}={path}, but {type(model).__name__} has no such layer.{nearest(path, layers)} "
            f"Give the head's whole module path. The outermost layers are: {known}."
        )
    return layers[path]


def head_names(model: nn.Module, path: str) -> set[str]:
    """The names of the tensors of a head that is to be trained."""
    if not any(parameter.requires_grad for parameter in find_head(model, path, "personal.head").parameters()):
        raise SetupError(
            f"personal.head={path} has no parameter to train in {type(model).__name__}. Name a layer that has."
        )
    return tensors_under(model, [path])
