"""What can be told of loaded code: whose it is, what it does and which outside values it reads.

It is read from the live objects, so it needs no source file, and it is what runs whatever the file now says.
"""

import dis
import inspect
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, lru_cache
from itertools import zip_longest
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

_ABSENT = object()
_LAYOUT = frozenset({"NOP", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "RESUME"})
_SAME_AS = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_SMALL_INT": "LOAD_CONST"}
# Python 3.10 has a step for each operator, where later versions have BINARY_OP with the operator's sign.
_SIGNS = """ADD + SUBTRACT - MULTIPLY * TRUE_DIVIDE / FLOOR_DIVIDE // MODULO % POWER ** MATRIX_MULTIPLY @
LSHIFT << RSHIFT >> AND & OR | XOR ^""".split()
_OPERATORS = {
    f"{kind}_{name}": sign + suffix
    for name, sign in zip(_SIGNS[::2], _SIGNS[1::2], strict=True)
    for kind, suffix in (("BINARY", ""), ("INPLACE", "="))
}


def package_of(thing: type | FunctionType) -> str:
    """The top-level package in which a class or a function was written."""
    module = thing.__module__ if isinstance(thing, type) else thing.__globals__.get("__name__")
    # Python gives these two as the home of a class that `exec` or `type` has made.
    if module in ("builtins", "abc") and isinstance(thing, type) and thing.__flags__ & (1 << 9):
        return module if hasattr(sys.modules[module], thing.__name__) else "__main__"
    return str(module or "__main__").partition(".")[0]


@cache
def is_library(package: str) -> bool:
    """Whether a package is flight, Python's own or installed, and so is not the user's own code."""
    module = sys.modules.get(package)
    if package == "__main__" or module is None:
        return False
    place = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    if place is None:
        return package in sys.stdlib_module_names
    installed = {"site-packages", "dist-packages"}.intersection(Path(place).parts)
    return package == "flight" or bool(installed) or Path(place).is_relative_to(sysconfig.get_path("stdlib"))


def is_local(function: FunctionType) -> bool:
    """Whether a function is a lambda or was written inside another, whatever name a decorator has given it."""
    return bool(function.__code__.co_flags & inspect.CO_NESTED) or function.__code__.co_name == "<lambda>"


def is_constant(value: Any) -> bool:
    """Whether a value that code reads from outside itself looks like a setting, and not like a working store."""
    if isinstance(value, tuple | list | frozenset):
        return bool(value) and all(map(is_constant, value))
    if isinstance(value, Tensor):
        return not value.requires_grad
    return value is None or isinstance(value, int | float | str | Enum | PurePath | np.generic | np.ndarray)


@lru_cache(maxsize=4096)
def steps(code: CodeType) -> tuple[tuple[str, Any], ...]:
    """Operations with their arguments, nested code included. Comments, docstrings and layout leave no trace."""
    every = list(dis.get_instructions(code))
    position, count = {}, 0
    for each in every:
        position[each.offset] = count
        count += each.opname not in _LAYOUT
    found: list[tuple[str, Any]] = []
    kept = [each for each in every if each.opname not in _LAYOUT]
    for each, following in zip_longest(kept, kept[1:]):
        name = _SAME_AS.get(each.opname, each.opname)
        if isinstance(each.argval, CodeType):
            found += steps(each.argval)
        elif name == "LOAD_CONST" and _tells_place(following):
            continue
        elif name in _OPERATORS:
            found.append(("BINARY_OP", _OPERATORS[name]))
        elif each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
            found.append((name, position.get(each.argval)))
        elif name == "KW_NAMES":
            found.append(("LOAD_CONST", code.co_consts[each.arg or 0]))
        else:
            found.append((name, each.argrepr if name == "BINARY_OP" else each.argval))
    return tuple(found)


def _tells_place(step: dis.Instruction | None) -> bool:
    """Whether a step takes the full name of a function (Python 3.10) or the line of a class (3.13)."""
    return step is not None and (step.opname == "MAKE_FUNCTION" or step.argval == "__firstlineno__")


def closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def defaults(function: FunctionType) -> dict[str, Any]:
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    positional = zip(reversed(names), reversed(function.__defaults__ or ()), strict=False)
    return {**dict(reversed(list(positional))), **(function.__kwdefaults__ or {})}


def reads(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """The globals and enclosed variables that a function reads and does not assign, by name.

    Of `args.rate` or `settings["rate"]` it gives the entry, since the rest may have nothing to do with it.
    """
    listed = steps(function.__code__)
    assigned = {name for step, name in listed if step in ("STORE_GLOBAL", "STORE_DEREF")}
    scopes = {"LOAD_GLOBAL": function.__globals__, "LOAD_DEREF": closure(function)}
    for index, (step, name) in enumerate(listed):
        if step not in scopes or name not in scopes[step] or name in assigned:
            continue
        value, rest = scopes[step][name], listed[index + 1 : index + 17]
        while (key := _key(rest)) is not None and (inner := _entry(value, key)) is not _ABSENT:
            name, value, rest = f"{name}.{key}", inner, rest[1 if rest[0][0] == "LOAD_ATTR" else 2 :]
        if not (isinstance(value, list) and rest and rest[0][0] == "LOAD_ATTR"):  # as in `seen.append`
            yield name, value


def _key(following: tuple[tuple[str, Any], ...]) -> Any:
    """The attribute or the fixed key that the next steps look up."""
    (step, key), after = [*following, ("", None), ("", None)][:2]
    indexed = step == "LOAD_CONST" and (after[0] == "BINARY_SUBSCR" or after == ("BINARY_OP", "[]"))
    return key if step == "LOAD_ATTR" or indexed else None


def _entry(holder: Any, key: Any) -> Any:
    if isinstance(holder, ModuleType) and is_library(holder.__name__.partition(".")[0]):
        return _ABSENT
    with suppress(Exception):  # it has no such entry, or only one that a property computes
        if not isinstance(holder, type | FunctionType):
            return holder[key] if isinstance(holder, Mapping) and key in holder else vars(holder)[key]
    return _ABSENT
