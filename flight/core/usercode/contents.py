"""A hash of what a value holds, by which a change is seen, also from one process to another."""

import hashlib
import itertools
import logging
import random
import re
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from numbers import Number
from operator import length_hint
from types import BuiltinMethodType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType, NoneType
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from flight.core.describe import content_hash
from flight.core.usercode.reach import Place, attributes_of, functions_in, is_own

_ENTRIES, _ELEMENTS, _DEPTH = (
    64,
    1024,
    8,
)  # what a glance takes in of a container, of an array, and of nesting
_SEEDED = (torch.default_generator, np.random.mtrand._rand, random._inst)


def glance(value: Any) -> str:
    """Cheap whatever the size, since it samples. The user's objects within are left to their own places."""
    return _hashed(_tokens(value, False))


def scrutiny(value: Any) -> str:
    """Of everything, the code of functions included."""
    return _hashed(_tokens(value, True))


def holds_numbers(value: Any) -> bool:
    return any(token.startswith(("number", "array")) for token in _tokens(value, False))


def _hashed(tokens: Iterator[str]) -> str:
    state = hashlib.sha256()
    for token in tokens:
        state.update(token.encode(errors="replace") + b"\0")
    return state.hexdigest()[:16]


def _tokens(start: Any, whole: bool) -> Iterator[str]:
    waiting, seen = [(start, 0)], {}  # `seen` also keeps its objects alive, so that no id is used again
    while waiting:
        value, depth = waiting.pop()
        yield type(value).__qualname__
        if isinstance(value, NoneType | str | bytes):
            yield repr(value)
        elif isinstance(value, Number | np.generic):
            yield f"number {value!r}"
        elif isinstance(value, Tensor | np.ndarray):
            yield f"array {tuple(value.shape)} {_array(value, whole)}"
        elif isinstance(value, type):
            yield f"{value.__module__}.{value.__qualname__}"
        elif isinstance(value, ModuleType | logging.Logger):
            yield value.name if isinstance(value, logging.Logger) else value.__name__
        elif id(value) not in seen and (whole or depth < _DEPTH):
            if not isinstance(value, tuple):  # equal ones may or may not be one object
                seen[id(value)] = value
            parts = _parts(value, whole)
            yield str(len(parts))
            waiting += [(part, depth + 1) for part in parts]


def _array(array: Any, whole: bool) -> str:
    if isinstance(array, np.memmap):
        return str(array.filename)
    if isinstance(array, np.ndarray):
        return content_hash(array if whole else array.flat[:: 1 + array.size // _ELEMENTS])
    if array.layout != torch.strided or array.is_meta or nn.parameter.is_lazy(array):
        return ""
    step = 1 if whole else 1 + array.numel() // _ELEMENTS
    return content_hash(array.detach().reshape(-1)[::step].clone(memory_format=torch.contiguous_format))


def _parts(value: Any, whole: bool) -> list[Any]:
    if any(value is generator for generator in _SEEDED) or isinstance(value, random.SystemRandom):
        return []
    if isinstance(value, torch.Generator):
        return [value.get_state().numpy().tobytes()]
    if isinstance(value, random.Random):
        return [hash(value.getstate()[1])]
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return [value.get_state(legacy=False) if hasattr(value, "get_state") else value.bit_generator.state]
    if isinstance(value, set | frozenset):
        return sorted(map(scrutiny, value)) if whole or len(value) <= _ENTRIES else [len(value)]
    if isinstance(value, dict | list | tuple | deque):
        entries: Any = value.items() if isinstance(value, dict) else value
        if whole or len(value) <= 2 * _ENTRIES:
            return list(entries)
        return [
            len(value),
            *itertools.islice(entries, _ENTRIES),
            *itertools.islice(reversed(entries), _ENTRIES),
        ]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    return _whole_object(value) if whole else _object(value)


def _whole_object(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        cells = [Place(cell, "").value for cell in value.__closure__ or ()] if is_own(value) else []
        return [value.__qualname__, value.__code__, value.__defaults__, cells]
    if not isinstance(value, MethodType) and (functions := functions_in(value)):
        return functions
    if attributes_of(value) and (is_own(type(value)) or isinstance(value, nn.Module)):
        return [vars(value)]
    try:
        return [cloudpickle.dumps(value)]
    except Exception:  # a lock or a connection, of which each process has its own
        return []


def _object(value: Any) -> list[Any]:
    if isinstance(value, nn.Module):
        return [*value.parameters(), *value.buffers()]
    if isinstance(value, MethodType | BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, GeneratorType):
        frame = value.gi_frame
        return [] if frame is None else [frame.f_lasti, dict(frame.f_locals)]
    if is_own(type(value)):
        return []
    if isinstance(value, itertools.cycle):  # it does not show where it is, so it counts as changed
        return [random.SystemRandom().random()]
    if isinstance(value, Iterator):
        return [length_hint(value), re.sub(r"0x\w+", "", repr(value)), getattr(value, "_num_yielded", None)]
    if isinstance(value, Mapping) and type(value).__module__.startswith("omegaconf"):
        return [repr(value)]
    return [{name: each for name, each in attributes_of(value).items() if not name.startswith("_")}]
