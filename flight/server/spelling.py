"""Warns of a method that looks like a hook and would never be called."""

import difflib
import inspect
import warnings
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

from lightning import LightningModule

from flight.core import Aggregator, Callback, ClientRule, Sampler
from flight.core.contracts import ReceivesWeights
from flight.core.flavours import lightning_of
from flight.core.usercode.reach import functions_in, is_own, mentioned

_KINDS = (ClientRule, Callback, Aggregator, Sampler, LightningModule)
_PREFIXES = ("on_", "before_", "after_")
_GIVEN = {
    "visit",
    "round",
    "run",
    "update",
    "updates",
    "trainer",
    "pl_module",
}  # what hooks call their arguments


def warn_of_stray_hooks(parts: Sequence[Any]) -> None:
    """A method that any of the parts' code mentions is a helper, whatever its name."""
    methods = {kind: list(_own_methods(kind)) for kind in dict.fromkeys(map(type, parts))}
    used = {
        word for found in methods.values() for name, f in found for word in mentioned(f.__code__) - {name}
    }
    for kind, found in methods.items():
        inherited = {name for base in kind.__mro__ if not is_own(base) for name in vars(base)}
        hooks = {name: hook for base in _KINDS if _is(kind, base) for name, hook in _hooks(base).items()}
        free = {name: hook for name, hook in hooks.items() if name not in dict(found)}
        for name, method in found:
            if name.startswith("_") or name in used or name in inherited or name in hooks:
                continue
            if advice := _advice(kind, name, method, free):
                warnings.warn(
                    f"{kind.__name__}.{name} is no hook, so flight never calls it. {advice}", stacklevel=2
                )


def _advice(kind: type, name: str, method: FunctionType, free: dict[str, Any]) -> str | None:
    arguments, prefixed = _arguments(method), name.startswith(_PREFIXES)

    def is_like(hook: Any) -> bool:
        """Names such as `sample` and `prepare` suit helpers too, so there the arguments must agree."""
        return prefixed or (
            len(arguments) == len(_arguments(hook)) and ("_" in name or arguments == _arguments(hook))
        )

    for other in _KINDS:
        if name in _hooks(other) and is_like(_hooks(other)[name]):
            if other is LightningModule and not prefixed:
                continue
            return f"It is a hook of {other.__name__}, and {kind.__name__} is none. Move it to one."
    takes_hooks_arguments = prefixed and bool(_GIVEN.intersection(arguments))
    for close in difflib.get_close_matches(name, free, cutoff=0.7 if takes_hooks_arguments else 0.85):
        if is_like(free[close]):
            return f"Did you mean {close}?"
    if takes_hooks_arguments and not _is(kind, LightningModule):
        return f"The hooks that it could add are {', '.join(hook for hook in free if hook.startswith(_PREFIXES))}."
    return None


def _is(kind: type, base: type) -> bool:
    return issubclass(kind, lightning_of(kind).LightningModule if base is LightningModule else base)


def _hooks(base: type) -> dict[str, Any]:
    found: dict[str, Any] = dict(inspect.getmembers(base, inspect.isfunction))
    if base is LightningModule:
        found = {
            name: f for name, f in found.items() if name.startswith(("on_", "configure_")) or "_step" in name
        }
        found["on_weights_received"] = ReceivesWeights.on_weights_received
    return {name: hook for name, hook in found.items() if not name.startswith("_") and name != "settings"}


def _own_methods(kind: type) -> Iterator[tuple[str, FunctionType]]:
    for base in filter(is_own, kind.__mro__):
        for name, value in vars(base).items():
            function = next(iter(functions_in(value)), None)
            if isinstance(function, FunctionType):
                yield (
                    f"_{name}" if isinstance(value, property | staticmethod | classmethod) else name,
                    function,
                )


def _arguments(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)[1:]
