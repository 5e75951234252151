"""Checks a call's arguments against the annotations of what is called. It imports no torch.

A value fits if it means what the annotation says: a NumPy scalar is a number, an int is a float, and a tuple, a
range or an array is a list. Text is never a flag or a list, and a flag is never a number.
"""

import inspect
import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, wraps
from numbers import Integral, Number, Real
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from flight.errors import SetupError

Checked = TypeVar("Checked", bound=Callable[..., Any])
_SHOWN = reprlib.Repr()
_SHOWN.maxstring = _SHOWN.maxother = 60
# Messages call an argument by its key on the command line. The first start of a module's name that fits decides.
_SECTIONS = {
    "aggregators": "aggregator",
    "compression": "compression",
    "conditions": "conditions",
    "core.local": "local",
    "data.augment": "augment",
    "data.partitions.dealing": "partition",
    "data.sources": "data",
    "faults": "byzantine",
    "models.backbones": "backbone",
    "models.optimizer": "local",
    "models": "model",
    "privacy": "privacy",
    "rules.byol_update": "update",
    "rules.client_id": "rules.client_id",
    "rules.feddecorr": "rules.feddecorr",
    "rules.moon": "rules.moon",
    "rules": "personal",
    "samplers": "sampler",
    "tracking.wandb": "wandb",
}


class _Type(NamedTuple):
    fits: Callable[[Any], bool]
    wording: str


def _scalar(value: Any) -> str:
    """Which of bool, int and float a number is, or an array or a tensor that holds just one. Else nothing."""
    if isinstance(value, Real):
        return "bool" if isinstance(value, bool) else "int" if isinstance(value, Integral) else "float"
    if hasattr(value, "dtype") and all(length == 1 for length in getattr(value, "shape", (0,))):
        return next((kind for kind in ("bool", "int", "float") if kind in str(value.dtype)), "")
    return ""


_ANY = _Type(lambda value: True, "anything")
_NUMBER = _Type(lambda value: _scalar(value) in ("int", "float"), "a number")
_WHOLE = _Type(lambda value: _scalar(value) == "int", "a whole number")
_PLAIN: dict[Any, _Type] = {
    NoneType: _Type(lambda value: value is None, "null"),
    bool: _Type(lambda value: _scalar(value) in ("bool", "int") and value in (0, 1), "true or false"),
    str: _Type(lambda value: isinstance(value, str), "text"),
    Callable: _Type(callable, "a function"),
    **dict.fromkeys((int, Integral), _WHOLE),
    **dict.fromkeys((float, Real, Number), _NUMBER),
}


def _type(annotation: Any, written: bool) -> _Type:
    """With `written`, values come from a config file, where text or a list may stand for an object."""
    kind, parts = get_origin(annotation) or annotation, get_args(annotation)
    if kind is Annotated:
        return _type(parts[0], written)
    if kind in (Union, UnionType):
        options = [_type(part, written) for part in parts]
        wordings = dict.fromkeys(option.wording for option in options)
        return _Type(lambda value: any(option.fits(value) for option in options), ", or ".join(wordings))
    if kind is Literal:
        return _Type(lambda value: value in parts, " or ".join(map(str, parts)))
    if kind is Any or not isinstance(kind, type) or getattr(kind, "_is_protocol", False):
        return _ANY
    if kind in _PLAIN:
        return _ANY if written and kind is Callable else _PLAIN[kind]
    if issubclass(kind, os.PathLike):
        return _Type(lambda value: isinstance(value, str | os.PathLike), "a path")
    if kind in (dict, Mapping):
        entry = _type(parts[1], written) if parts else _ANY
        return _Type(
            lambda value: (
                isinstance(value, Mapping) and (entry is _ANY or all(map(entry.fits, value.values())))
            ),
            "a mapping" if entry is _ANY else f"a mapping in which each value is {entry.wording}",
        )
    if kind is tuple and parts and ... not in parts:
        return _row([_type(part, written) for part in parts])
    if kind in (list, tuple, set, frozenset, Sequence, Iterable):
        return _list(_type(parts[0], written) if parts else _ANY)
    name = f"flight.{kind.__name__}" if kind.__module__.startswith("flight.core") else kind.__name__
    return _ANY if written else _Type(lambda value: isinstance(value, kind), f"an instance of {name}")


def _is_list(value: Any) -> bool:
    sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return sized and not isinstance(value, str | bytes | Mapping | type)


def _list(entry: _Type) -> _Type:
    def fits(value: Any) -> bool:
        if not _is_list(value):
            return isinstance(value, Iterator)  # looking at its entries would use them up
        if entry is _ANY:
            return True
        alike = isinstance(value, range) or str(getattr(value, "dtype", "object")) != "object"
        return all(map(entry.fits, value[:1] if alike else value))

    short = {"anything": "a list", "text": "a list of words", "text, or a path": "a list of folders"}
    return _Type(fits, short.get(entry.wording, f"a list in which each entry is {entry.wording}"))


def _row(entries: list[_Type]) -> _Type:
    def fits(value: Any) -> bool:
        if not _is_list(value) or len(value) != len(entries):
            return False
        return all(entry.fits(item) for entry, item in zip(entries, value, strict=True))

    return _Type(fits, f"a list of {len(entries)} entries ({'; '.join(entry.wording for entry in entries)})")


def _types(function: Callable[..., Any], written: bool) -> dict[str, _Type]:
    """Each parameter's type. One without an annotation is a flag if its default is."""
    source = inspect.unwrap(function.__init__ if isinstance(function, type) else function)  # type: ignore[misc]
    types = {}
    for name, parameter in inspect.signature(source).parameters.items():
        annotation: Any = bool if isinstance(parameter.default, bool) else Any
        if parameter.annotation is not parameter.empty:
            holder = type("Holder", (), {"__annotations__": {name: parameter.annotation}})
            with suppress(NameError, AttributeError, SyntaxError, TypeError):  # it is for type checkers alone
                annotation = get_type_hints(holder, localns=getattr(source, "__globals__", {}))[name]
        types[name] = _type(annotation | None if parameter.default is None else annotation, written)
    return types


def check_settings(path: str, target: Callable[..., Any], settings: Mapping[str, Any]) -> None:
    """Refuse a config section's values that the annotations of its `_target_` rule out."""
    types = _types(target, written=True)
    for name, value in settings.items():
        _check_setting(f"{path}.{name}", value, types.get(name, _ANY))


def check_type(key: str, value: Any, annotation: Any) -> None:
    _check_setting(key, value, _type(annotation, written=True))


def _check_setting(key: str, value: Any, kind: _Type) -> None:
    if not kind.fits(value):
        shown = "null" if value is None else value if isinstance(value, str) else _SHOWN.repr(value)
        raise SetupError(f"{key}={shown}: use {kind.wording}.")


def typed(target: Checked) -> Checked:
    """Have a function, or a class's constructor, refuse arguments of another type than it declares."""
    if not isinstance(target, type):
        return _checking(target)
    for owner in target.__mro__:
        if owner.__module__.startswith("flight.") and "__init__" in vars(owner):
            owner.__init__ = _checking(vars(owner)["__init__"])  # type: ignore[misc]
    return target


def type_exports(namespace: dict[str, Any], methods_of: Iterable[type] = ()) -> None:
    """Apply `typed` to all in a module's `__all__`, or for the classes in `methods_of` to their public methods.

    flight's own calls go to a function's home module, and so are not checked at each step.
    """
    for name in namespace["__all__"]:
        value = namespace[name]
        if value in methods_of:
            for key, method in list(vars(value).items()):
                if inspect.isfunction(method) and not key.startswith("_"):
                    setattr(value, key, _checking(method))
        else:
            namespace[name] = typed(value)
            if not isinstance(value, type):
                namespace[name].__module__ = namespace["__name__"]  # where pickle will look for it


def _checking(function: Any) -> Any:
    if hasattr(function, "_checks_types"):
        return function
    signature, types = inspect.signature(function), cache(lambda: _types(function, written=False))
    spec, home = inspect.getfullargspec(function), function.__module__.removeprefix("flight.")
    section = next((f"{name}." for start, name in _SECTIONS.items() if home.startswith(start)), "")

    @wraps(function)
    def checking(*args: Any, **kwargs: Any) -> Any:
        if not ("torch" in sys.modules and sys.modules["torch"].compiler.is_compiling()):
            known = types()
            rest = [(spec.varargs, value) for value in args[len(spec.args) :]]
            for name, value in (*zip(spec.args, args, strict=False), *rest, *kwargs.items()):
                if name in known and not known[name].fits(value):
                    caller = type(args[0]) if function.__name__ == "__init__" else function
                    wording = known[name].wording.replace("null", "None")
                    setting = f"{section}{name}={_SHOWN.repr(value)}"
                    raise SetupError(f"{caller.__name__} got {setting}: give {wording}.")
        return function(*args, **kwargs)

    vars(checking).update(__signature__=signature, _checks_types=True)
    return checking
