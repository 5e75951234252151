"""A module's copy that trains as the original would. `deepcopy` alone loses or refuses several things."""

import copyreg
from copy import deepcopy
from types import CellType, FunctionType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from flight.core.contracts import traits

Module = TypeVar("Module", bound=nn.Module)
_HOOKS = {
    "_backward_hooks": "register_hook",
    "_post_accumulate_grad_hooks": "register_post_accumulate_grad_hook",
}


def copy_module(model: Module) -> Module:
    """It keeps the parameters' attributes and hooks, and its lambdas refer to its own layers."""
    memo: dict[int, Any] = {}
    for layer in model.modules():
        for value in vars(layer).values():
            if isinstance(value, Tensor) and not value.is_leaf:  # as `weight_norm` leaves one
                memo[id(value)] = value.detach().clone()
        if parametrize.is_parametrized(layer):  # or torch would not let it travel to a worker
            copyreg.pickle(type(layer), _by_attributes)
    copy = deepcopy(model, memo)
    for old, new in zip(model.parameters(), copy.parameters(), strict=True):
        vars(new).update(deepcopy(vars(old), memo) if vars(old) else {})
    add_hooks(copy, [(name, kind, _rebound(hook, memo)) for name, kind, hook in gradient_hooks(model)])
    for layer in copy.modules():
        attributes: Any = vars(layer)
        for holder in (
            attributes,
            *(value for value in attributes.values() if isinstance(value, dict | list)),
        ):
            for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                if isinstance(value, FunctionType):
                    holder[key] = _rebound(value, memo)
    return copy


def gradient_hooks(model: nn.Module) -> list[tuple[str, str, Any]]:
    """(parameter, method that registers, hook), which neither copying nor pickling keeps."""
    return [
        (name, method, hook)
        for name, parameter in model.named_parameters()
        for attribute, method in _HOOKS.items()
        for hook in (getattr(parameter, attribute) or {}).values()
    ]


def add_hooks(model: nn.Module, hooks: list[tuple[str, str, Any]]) -> None:
    for name, method, hook in hooks:
        getattr(model.get_parameter(name), method)(hook)


def scratch_names(model: nn.Module) -> list[str]:
    """The attributes that each step sets before it reads them: the declared ones, and those of `weight_norm`."""
    hooks = (hook for layer in model.modules() for hook in layer._forward_pre_hooks.values())
    own = (vars(hook) for hook in hooks if type(hook).__module__.startswith("torch.nn.utils."))
    return [
        *traits(model).scratch_attributes,
        *(hook.get("name") or hook.get("_tensor_name", "") for hook in own),
    ]


def _by_attributes(layer: nn.Module) -> tuple[Any, ...]:
    return object.__new__, (type(layer),), vars(layer)


def _rebound(function: Any, memo: dict[int, Any]) -> Any:
    """The same function, holding the copies of whatever it held of the original module."""
    if not isinstance(function, FunctionType):
        return deepcopy(function, memo)
    cells, defaults = function.__closure__ or (), function.__defaults__ or ()
    held = list(map(_content, cells))
    if not any(id(value) in memo for value in (*held, *defaults)):
        return function
    closure = (CellType(memo[id(v)]) if id(v) in memo else cell for v, cell in zip(held, cells, strict=True))
    defaults = tuple(memo.get(id(value), value) for value in defaults)
    new = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, tuple(closure))
    new.__kwdefaults__, new.__qualname__ = function.__kwdefaults__, function.__qualname__
    vars(new).update(vars(function))
    return new


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable was never set
        return None
