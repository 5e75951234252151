"""Finds the user's own code that a visit can reach, and the places in which that code can keep a value."""

import inspect
import logging
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import islice
from numbers import Number
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
from torch import Tensor

from flight.core.flavours import is_trainer, lightning_of
from flight.core.rule import ClientRule
from flight.core.seeding import GENERATORS

ABSENT = "(absent)"
_LEAVES = (NoneType, Number, str, bytes, range, Tensor, np.ndarray, np.generic, Path, logging.Logger)
_LIBRARIES = ("flight", "lightning", "pytorch_lightning", "torch")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib")})
_ENTRIES = 256  # looked at in any one container: a long one holds more of the same


def is_own(thing: Any) -> bool:
    """Whether a class, function or Python module is the user's, and not flight's or an installed library's."""
    if isinstance(thing, ModuleType):
        return _is_own(thing.__name__, vars(thing).get("__file__"))
    if isinstance(thing, FunctionType):
        return _is_own(str(thing.__globals__.get("__name__")), thing.__code__.co_filename)
    if issubclass(thing, lightning_of(thing).LightningModule | ClientRule):
        return thing.__module__.partition(".")[0] not in _LIBRARIES
    module = sys.modules.get(thing.__module__)
    return module is None or is_own(module)


@cache
def _is_own(module: str, file: str | None) -> bool:
    if file is None or module.partition(".")[0] in (*_LIBRARIES, *sys.stdlib_module_names):
        return module == "__main__"
    return not file.startswith(_INSTALLED) and not {"site-packages", "dist-packages"} & set(Path(file).parts)


def mentioned(code: CodeType) -> set[str]:
    """The names in some code, and the texts that `getattr` could take for names."""
    names = {*code.co_names, *code.co_freevars}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= mentioned(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            names.add(constant)
    return names


def attributes_of(value: Any) -> dict[str, Any]:
    """Its own, without asking a `__getattr__`, which may answer anything."""
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return attributes if isinstance(attributes, dict) else {}


def functions_in(member: Any) -> list[FunctionType]:
    """Those that a class's member stands for, without their decorators."""
    if isinstance(member, property):
        return [*functions_in(member.fget), *functions_in(member.fset)]
    if isinstance(member, staticmethod | classmethod):
        return functions_in(member.__func__)
    if isinstance(member, cached_property):
        return functions_in(member.func)
    is_wrapper = not isinstance(member, type) and "__wrapped__" in attributes_of(member)
    inner = inspect.unwrap(member) if is_wrapper else member
    return [inner] if isinstance(inner, FunctionType) else []


@dataclass(frozen=True, eq=False)
class Place:
    """A name in a Python module, a class, an object or a closure."""

    owner: Any
    name: str

    @property
    def value(self) -> Any:
        if isinstance(self.owner, CellType):
            try:
                return self.owner.cell_contents
            except ValueError:
                return ABSENT
        return vars(self.owner).get(self.name, ABSENT)

    @property
    def exists(self) -> bool:
        return self.value is not ABSENT

    def __str__(self) -> str:
        if isinstance(self.owner, CellType):
            return self.name
        named = self.owner if isinstance(self.owner, type | ModuleType) else type(self.owner)
        return f"{named.__name__}.{self.name}"


@dataclass(frozen=True)
class Code:
    """One of the user's functions. `holder` is its class, if it is a method."""

    function: FunctionType
    name: str
    holder: type | None = None


class Reach:
    """All that can be reached from some objects through attributes, classes and the names in the user's code.

    Attributes:
        code: The user's functions and methods.
        held: Those of the functions that an object holds, as a data set holds its transform.
        names: All that their code mentions.
        spaces: The user's Python modules and classes, and flight's classes.
        objects: The instances of the user's classes, each with the number of the first root that holds it, or None
            if it was reached through a class, a closure or a global.
        generators: The places in other objects that hold a random generator, with the same number.
        cells: The variables of the user's closures.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.code: list[Code] = []
        self.held: list[FunctionType] = []
        self.names: set[str] = set()
        self.spaces: list[Any] = []
        self.objects: list[tuple[Any, int | None]] = []
        self.generators: list[tuple[Place, int | None]] = []
        self.cells: list[Place] = []
        self._seen: dict[int, Any] = {}
        self._modules: dict[str, tuple[dict[str, Any], set[str]]] = {}  # with the names followed so far
        self._packages: set[str] = set()  # installed, but home to the user's module or rule
        for number, root in enumerate(roots):
            self._walk([root], number)
        while waiting := list(self._globals()):
            self._walk(waiting, None)

    def _walk(self, waiting: list[Any], start: int | None) -> None:
        queue = deque((value, start, False) for value in waiting)
        while queue:
            value, root, is_held = queue.popleft()
            if isinstance(value, _LEAVES) or id(value) in self._seen or is_trainer(value):
                continue
            self._seen[id(value)] = value
            if (is_held or root is not None) and isinstance(value, FunctionType) and self._owns(value):
                self.held.append(value)
            holds = not isinstance(value, type | FunctionType)
            queue.extend((inner, root if holds else None, holds) for inner in self._inside(value, root))

    def _owns(self, thing: Any) -> bool:
        module = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__
        return is_own(thing) or str(module).partition(".")[0] in self._packages

    def _inside(self, value: Any, root: int | None) -> Iterable[Any]:
        if isinstance(value, ModuleType):
            if self._owns(value):
                self._enter(vars(value))
                # It may be read with `getattr`, or `vars`.
                self.names |= {name for name, each in vars(value).items() if _is_plain(each)}
            return ()
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType):
            return self._function(value, value.__name__, None)
        if isinstance(value, MethodType):
            return value.__self__, value.__func__
        if isinstance(value, partial):
            return value.func, value.args, value.keywords
        entries = value.values() if isinstance(value, dict) else value
        inside = (
            list(islice(entries, _ENTRIES)) if isinstance(value, dict | list | tuple | set | deque) else []
        )
        attributes = attributes_of(value)
        if type(value).__dictoffset__ and self._owns(type(value)):
            self.objects.append((value, root))
        else:
            drawing = [name for name, each in attributes.items() if isinstance(each, GENERATORS)]
            self.generators += [(Place(value, name), root) for name in drawing]
        # A rule's record of its arguments holds nothing of its own.
        return type(value), *inside, *(each for name, each in attributes.items() if name != "_arguments")

    def _class(self, kind: type) -> Iterator[Any]:
        if is_own(kind) and issubclass(kind, lightning_of(kind).LightningModule | ClientRule):
            self._packages.add(kind.__module__.partition(".")[0])
        yield from kind.__bases__
        if kind.__module__.startswith("flight.") or self._owns(kind):
            self.spaces.append(kind)
        if self._owns(kind):
            for name, member in list(vars(kind).items()):
                functions = functions_in(member)
                for function in functions:
                    self._seen[id(function)] = function
                    yield from self._function(function, name, kind)
                if not functions and not name.startswith("__"):
                    yield [member]

    def _function(self, function: FunctionType, name: str, holder: type | None) -> Iterator[Any]:
        if not self._owns(function):
            yield getattr(function, "__wrapped__", None)
            return
        self.code.append(Code(function, name, holder))
        names = mentioned(function.__code__)
        self.names |= names
        self._enter(function.__globals__)
        cells = list(map(Place, function.__closure__ or (), function.__code__.co_freevars))
        self.cells += cells
        yield from (cell.value for cell in cells)
        yield from (function.__defaults__, function.__kwdefaults__)
        outers = [
            outer for outer in (function.__globals__.get("__package__"), *names) if outer in sys.modules
        ]
        for imported in (*outers, *(f"{outer}.{name}" for outer in outers for name in names)):
            if imported in sys.modules and imported not in function.__globals__:  # inside the function
                yield sys.modules[imported]

    def _enter(self, space: dict[str, Any]) -> None:
        name = str(space.get("__name__"))
        if name not in self._modules:
            self._modules[name] = space, set()
            if (module := sys.modules.get(name)) is not None and vars(module) is space:
                self.spaces.append(module)

    def _globals(self) -> Iterator[Any]:
        for space, followed in list(self._modules.values()):
            new = (self.names - followed) & space.keys()
            followed |= new
            yield from (space[name] for name in sorted(new) if not name.startswith("__"))


def _is_plain(value: Any) -> bool:
    return isinstance(value, NoneType | Number | str | tuple)
