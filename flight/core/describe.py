"""Objects as plain settings, so that a run made in Python knows when it is resumed with others.

An object is described by what pickle would save of it, so no class needs to be known here. A description holds no
address and no order that depends on the process. Plain data are described as in `outline`.
"""

import copyreg
import dataclasses
import inspect
import json
import math
import sys
import warnings
import zlib
from collections import ChainMap, deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from functools import cache, cached_property, partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from lightning.fabric.loggers import Logger
from omegaconf import Container, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from torch import Tensor, nn

from flight.core import code
from flight.core.flavours import is_trainer
from flight.core.outline import Described, content_hash, outline, stored_name
from flight.core.seeding import GENERATORS

__all__ = [
    "Described",
    "Describer",
    "abridged",
    "beside",
    "content_hash",
    "describe",
    "is_resource",
    "layer_attributes",
    "outline",
    "stored_name",
]

CLASS, FUNCTION = "class", "def"  # keywords, so that no attribute or argument has these names
LONGEST = 4000  # characters of one object's description; a longer one is hashed
DEEPEST = 64
_PLUMBING = frozenset("asyncio concurrent logging multiprocessing queue threading unittest weakref".split())
_ATTRIBUTES_FOLLOW_ARGUMENTS = ("torch", "torchmetrics", "flight")
_MEANINGFUL_STEPS = ("LOAD_CONST", "RETURN_CONST", "LOAD_GLOBAL", "LOAD_ATTR", "BINARY_OP", "COMPARE_OP")


def describe(value: Any) -> Any:
    """Reduce a value, with all that it holds, to what YAML and JSON hold."""
    return Describer()(value)


def is_resource(value: Any) -> bool:
    """Whether an object belongs to the process and not to the experiment, as a file, a lock or a logger does."""
    kind = type(value)
    if isinstance(value, (*GENERATORS, Iterator, torch.device, Logger, ModuleType)) or is_trainer(value):
        return True
    package = code.package_of(kind)
    closes = hasattr(kind, "__exit__") and not isinstance(value, torch.autocast)
    return (closes or package in _PLUMBING) and code.is_library(package)


def beside(values: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Both in one. A value whose key `fixed` takes for something else moves to that key with an underscore."""
    moved = {f"{key}_": values[key] for key in fixed if values.get(key) not in (None, fixed[key])}
    return {**values, **fixed, **moved}


def abridged(description: Any) -> Any:
    return description if len(json.dumps(description)) <= LONGEST else {"hash": content_hash(description)}


def layer_attributes(layer: nn.Module) -> dict[str, Any]:
    """A layer's public attributes and its hooks, without those that only follow from its arguments."""
    kind: type = type(layer)
    found = {key: value for key, value in vars(layer).items() if key[0] != "_" and key != "training"}
    if code.package_of(kind) in _ATTRIBUTES_FOLLOW_ARGUMENTS:
        found = {key: value for key, value in found.items() if key in _arguments(kind)}
    hooks = [*layer._forward_pre_hooks.values(), *layer._forward_hooks.values()]
    return {**found, "_hooks": hooks} if hooks else found


@cache
def _arguments(kind: type) -> frozenset[str]:
    makers = (vars(base).get("__init__") for base in kind.__mro__)
    return frozenset(
        name for make in makers if inspect.isfunction(make) for name in inspect.signature(make).parameters
    )


class Describer:
    """Describes values. The `known` objects and instances of `known_kind` are told elsewhere, and only named."""

    def __init__(self, known: Iterable[Any] = (), known_kind: type | None = None) -> None:
        self._known_kind, self._depth = known_kind, 0
        # An object is kept beside its description, so that no other takes its id.
        self._seen: ChainMap[int, tuple[Any, Any]] = ChainMap(
            {id(each): (each, _name(each)) for each in known}
        )

    def __call__(self, value: Any) -> Any:
        return json.loads(json.dumps(self._any(value)))  # with no part shared, for which YAML has anchors

    def _any(self, value: Any) -> Any:
        if isinstance(value, np.generic) and type(value.item()) is not type(value):
            value = value.item()
        if value is None or type(value) in (bool, int, float, str):
            return "nan" if isinstance(value, float) and math.isnan(value) else value
        if id(value) not in self._seen:
            if type(value) is self._known_kind or self._depth > DEEPEST:
                return _name(value)
            self._seen[id(value)] = (value, _name(value))  # for what refers back to it
            self._depth += 1
            try:
                self._seen[id(value)] = (value, self._new(value))
            except Exception as error:  # looking into an object runs code of its class
                warnings.warn(
                    f"flight cannot look into a {_name(value)} ({type(error).__name__}: {error}), so a change to it "
                    "is not noticed. Pass the values that define it as `config`.",
                    stacklevel=2,
                )
            self._depth -= 1
        return self._seen[id(value)][1]

    def _new(self, value: Any) -> Any:
        if isinstance(value, PurePath | str | Enum):
            return f"{_name(value)}.{value.name or value.value}" if isinstance(value, Enum) else str(value)
        if isinstance(value, bytes | bytearray):
            return f"{len(value)} bytes {zlib.crc32(value):08x}"
        if isinstance(value, Tensor | np.ndarray):
            return self._array(value)
        if isinstance(value, Described):
            own = type(value).settings  # a class may use this name for something else
            settings = (own if inspect.isfunction(own) else Described.settings)(value)
            return beside(self._entries(settings), {"name": _name(value)})
        if isinstance(value, Container):
            return self._any(_resolved(value))
        if isinstance(value, Mapping):
            return self._entries({**self._additions(value), **value})
        if isinstance(value, list | tuple | range | deque):
            items, more = [self._any(item) for item in value], self._additions(value)
            return {**self._entries(more), "in": items} if more else items
        if isinstance(value, set | frozenset):
            return sorted(map(self._apart, value), key=json.dumps)
        if isinstance(value, type | ModuleType):
            return stored_name(value)
        if isinstance(value, FunctionType | MethodType | BuiltinFunctionType | partial):
            return self._function(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, nn.Module):
            return self._record(value)
        if is_resource(value):
            return _name(value)
        parts = self._layer(value) if isinstance(value, nn.Module) else _pickled(value)
        if isinstance(parts, str):
            return parts
        return {CLASS: _name(value), **abridged(self._entries(parts))} if parts else _name(value)

    def _entries(self, mapping: Mapping[Any, Any]) -> dict[str, Any]:
        values = {self._key(key): item for key, item in mapping.items()}
        if len(values) < len(mapping):  # keys that are described alike
            return {"in": sorted(map(self._apart, mapping.items()), key=json.dumps)}
        described = {key: self._any(values[key]) for key in sorted(values)}
        return {key: described[key] for key in values}

    def _key(self, key: Any) -> str:
        described = self._apart(key)
        return described if isinstance(described, str) else str(key if _is_flat(key) else described)

    def _apart(self, value: Any) -> Any:
        """A description that does not depend on whether its siblings came before it."""
        self._seen = self._seen.new_child()
        described = self._any(value)
        self._seen = self._seen.parents
        return described

    def _additions(self, container: Any) -> dict[str, Any]:
        """What a container of the user's own class holds beside its items."""
        own = not code.is_library(code.package_of(type(container)))
        return _without_caches(container, vars(container)) if own and type(container).__dictoffset__ else {}

    def _array(self, value: Any) -> str:
        shape = tuple(value.shape)
        if isinstance(value, np.ndarray):
            value = self._any(value.tolist()) if value.dtype.hasobject else value
        elif value.is_meta:
            value = None
        else:
            value = (value.dequantize() if value.is_quantized else value).to_dense().resolve_conj()
        return f"{shape} {content_hash(value)}"

    def _record(self, value: Any) -> dict[str, Any]:
        """A dataclass's fields. Its class counts where it brings behaviour of its own."""
        kind = type(value)
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
        if code.package_of(kind) == "flight":
            return self._entries(fields)
        methods = (name for name, _ in inspect.getmembers(kind, inspect.isfunction))
        acts = any(name == "__call__" or not name.startswith("__") for name in methods)
        named = {CLASS: stored_name(kind)} if acts else {}
        return self._entries({**named, **self._additions(value), **fields})

    def _layer(self, layer: nn.Module) -> dict[str, Any]:
        tensors = {**layer._parameters, **layer._buffers}
        return {**layer_attributes(layer), **tensors, **layer._modules}

    def _function(self, function: Any) -> Any:
        """Its name, with all that was bound to it."""
        if isinstance(function, partial):
            bound = {"*": function.args or None, **function.keywords}
            return {FUNCTION: self._any(function.func), **abridged(self._entries(bound))}
        if isinstance(function, FunctionType):
            name, bound = function.__name__, _bound_to(function)
        else:
            owner = None if isinstance(function.__self__, ModuleType | None) else function.__self__
            name = self._any(function.__func__) if isinstance(function, MethodType) else function.__name__
            bound = {} if owner is None or is_resource(owner) else {"self": owner}
        return {FUNCTION: name, **abridged(self._entries(bound))} if bound else name


def _name(value: Any) -> str:
    return stored_name(type(value))


def _is_flat(key: Any) -> bool:
    return (
        all(map(_is_flat, key)) if type(key) is tuple else key is None or isinstance(key, int | float | str)
    )


def _resolved(config: Container) -> Any:
    try:
        return OmegaConf.to_container(config, resolve=True)
    except OmegaConfBaseException:  # an entry that cannot be resolved is one that nothing reads
        if not OmegaConf.is_dict(config):
            return OmegaConf.to_container(config)
    section: Any = config
    entries: Any = OmegaConf.to_container(config)
    for key in entries:
        try:
            entries[key] = section[key]
        except OmegaConfBaseException:
            continue
    return entries


def _bound_to(function: FunctionType) -> dict[str, Any]:
    """Defaults, enclosed variables and the constants that a function reads. A library's own are its affair."""
    library = code.is_library(code.package_of(function))
    published = getattr(sys.modules.get(function.__module__), function.__name__, None) is function
    wraps_own = not code.is_library(str(function.__module__).partition(".")[0])
    if library and not wraps_own and (published or not code.is_local(function)):
        return {}
    read = {} if library else {name: value for name, value in code.reads(function) if code.is_constant(value)}
    enclosed = {name: value for name, value in code.closure(function).items() if name != "__class__"}
    read = {name: value for name, value in read.items() if name.partition(".")[0] not in enclosed}
    bound = {**read, **code.defaults(function), **enclosed, **({} if library else vars(function))}
    if function.__name__ == "<lambda>":  # which has no other name than what it does
        steps = code.steps(function.__code__)
        meaning = [step if "NEGATIVE" in step else value for step, value in steps if _means(step)]
        bound["lambda"] = content_hash(describe(meaning))
    return bound


def _means(step: str) -> bool:
    return step in _MEANINGFUL_STEPS or "NEGATIVE" in step


def _pickled(value: Any) -> dict[str, Any] | str:
    """The arguments, state and items from which pickle would rebuild an object, or the name that it would save."""
    kind = type(value)
    attributes = vars(value) if kind.__dictoffset__ else {}
    if "__wrapped__" in attributes and code.is_library(code.package_of(kind)):  # such as a cached function
        return {FUNCTION: attributes["__wrapped__"]}
    try:
        reduce: Any = copyreg.dispatch_table.get(kind)
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # it refuses to be pickled
        return _without_caches(value, attributes)
    if isinstance(reduced, str):
        return reduced
    padded: list[Any] = [*reduced, None, None, None]
    _, arguments, state, items, pairs = padded[:5]
    if (
        isinstance(state, tuple)
        and len(state) == 2
        and isinstance(state[1], dict)
        and hasattr(kind, "__slots__")
    ):
        state = {**(state[0] or {}), **state[1]}
    parts = {
        "*": [argument for argument in arguments if argument is not kind] or None,
        "in": [*(items or ()), *(pairs or ())] or None,
        "as": None if isinstance(state, dict) else state,
    }
    named = _without_caches(value, state) if isinstance(state, dict) else {}
    return {**{key: part for key, part in parts.items() if part is not None}, **named}


def _without_caches(owner: Any, state: Mapping[Any, Any]) -> dict[str, Any]:
    """An object's attributes. A library's private ones count only behind a public name, or if it has no others."""
    kind: type = type(owner)
    kept = {
        key: item
        for key, item in state.items()
        if not isinstance(getattr(kind, str(key), 0), cached_property)
    }
    private = {key for key in kept if str(key).startswith("_")}
    if not code.is_library(code.package_of(kind)) or len(private) == len(kept):
        return kept
    shown = {key for key in private if hasattr(kind, key.lstrip("_")) or key.lstrip("_") in _arguments(kind)}
    return {key: item for key, item in kept.items() if key not in private - shown}
