"""Brings a new process the values that a script has changed in its Python modules and classes.

A pickle names a module or a class, and the new process imports it as its file has it.
"""

import io
import linecache
import os
import sys
from collections.abc import Iterable, Iterator
from enum import Enum
from functools import reduce
from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch

from flight.core.usercode.contents import scrutiny
from flight.core.usercode.flow import Flow
from flight.core.usercode.reach import Place, Reach, functions_in
from flight.errors import SetupError

Address = tuple[str, str, str]  # the module, the class within it or nothing, and the name
_BOOKKEEPING = ("_abc_impl", "_is_protocol", "_field_defaults")


class Namespaces:
    """The module-level and class-level values that the user's code can read, starting from `roots`."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._reach = Reach(roots)
        self._places = dict(self._importable())
        self.hashes = {address: scrutiny(place.value) for address, place in self._places.items()}

    def sources(self) -> dict[str, Any]:
        """The entries of `linecache` for code that lies in no file, as a notebook's does."""
        files = {code.function.__code__.co_filename for code in self._reach.code} & linecache.cache.keys()
        return {
            file: linecache.cache[file]
            for file in files
            if not os.path.exists(file) and linecache.getlines(file)
        }

    def _importable(self) -> Iterator[tuple[Address, Place]]:
        """What lies in `__main__` or inside a function travels by value, and so needs no help."""
        for space in self._reach.spaces:
            is_module = isinstance(space, ModuleType)
            module, path = (space.__name__, "") if is_module else (space.__module__, space.__qualname__)
            if (
                module == "__main__"
                or module not in sys.modules
                or _find(sys.modules[module], path) is not space
            ):
                continue
            if not is_module and issubclass(space, Enum | tuple):
                continue
            for name, value in vars(space).items():
                special = name in _BOOKKEEPING or (name.startswith("__") and not functions_in(value))
                if name.isidentifier() and not special and (name in self._reach.names or not is_module):
                    yield (module, path, name), Place(space, name)

    def pack(self, addresses: Iterable[Address]) -> bytes:
        """The values at those addresses, for `adopt`."""
        values = {}
        for address in addresses:
            place = self._places[address]
            try:
                _saved(place.value)
                values[address] = place.value, _code(place.value) if _is_as_written(place.value) else None
            except Exception as error:
                if not Flow(self._reach).is_cache(
                    place
                ):  # such as a file that each process opens on first use
                    raise SetupError(_refusal(str(place), f"cannot be copied to them ({error})")) from error
        return _saved(values)


def differing(hashes: dict[Address, str]) -> list[Address]:
    """In a new process: the addresses that hold something else than in the script's."""
    places = {address: _place(address) for address in hashes}
    return [
        address for address, place in places.items() if place and scrutiny(place.value) != hashes[address]
    ]


def adopt(packed: bytes) -> None:
    for address, (value, code) in torch.load(io.BytesIO(packed), weights_only=False).items():
        place = _place(address)
        assert place is not None
        if code not in (None, _code(value)):  # a function travels by its name, where that leads back to it
            raise SetupError(
                _refusal(str(place), "was replaced, or edited in its file since it was imported")
            )
        setattr(place.owner, place.name, value)


def _functions(value: Any) -> list[FunctionType]:
    return [value] if isinstance(value, FunctionType) else functions_in(value)


def _code(value: Any) -> str:
    return scrutiny([function.__code__ for function in _functions(value)])


def _is_as_written(value: Any) -> bool:
    """False if an import hook, such as pytest's, may have rewritten its code in this process alone."""
    loaders = [function.__globals__.get("__loader__") for function in _functions(value)]
    return all(loader is None or type(loader) in (SourceFileLoader, type) for loader in loaders)


def _place(address: Address) -> Place | None:
    module, path, name = address
    try:
        owner = _find(import_module(module), path)
    except ImportError:  # then nothing in this process can read it
        return None
    return None if owner is None else Place(owner, name)


def _find(module: Any, path: str) -> Any:
    return reduce(lambda outer, name: getattr(outer, name, None), path.split(".") if path else (), module)


def _saved(value: Any) -> bytes:
    torch.save(value, content := io.BytesIO(), pickle_module=cloudpickle)
    return content.getvalue()


def _refusal(place: str, reason: str) -> str:
    return (
        f"The workers would not see this process's {place}, which {reason}. Hand it to the module, the data set "
        "or the rule as an argument, or use workers=1, or start the ranks with torchrun."
    )
