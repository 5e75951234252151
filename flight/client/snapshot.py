"""Puts a module's Python state back as it was, far faster than copying the module."""

import logging
from collections import deque
from collections.abc import Collection, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from flight.core import seeding

_OPAQUE = (type, ModuleType, FunctionType, MethodType, logging.Logger)


class Snapshot:
    """Remembers every attribute, container, array and loose tensor that a module, or any `root`, can reach.

    The contents of `managed` objects are left to the caller.
    """

    def __init__(self, root: Any, managed: Collection[Any] = ()) -> None:
        self._empty: list[Any] = []
        self._filled: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self.generators: list[Any] = []
        seen = {id(value) for value in managed}
        waiting: list[Any] = [root]
        while waiting:
            value = waiting.pop()
            if id(value) not in seen:
                seen.add(id(value))
                waiting.extend(self._remember(value))

    def _remember(self, value: Any) -> Collection[Any]:
        """Record one object and return those that it holds."""
        if isinstance(value, Tensor):
            self._arrays.append((value.detach(), value.detach().clone()))
        elif isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._arrays.append((value, value.copy()))
        elif isinstance(value, seeding.GENERATORS):
            self.generators.append(value)
        elif isinstance(value, dict | list | set | deque):
            if value:
                self._filled.append((value, dict(value) if isinstance(value, dict) else list(value)))
            else:
                self._empty.append(value)
            return list(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, tuple):
            return value
        elif not isinstance(value, _OPAQUE) and type(getattr(value, "__dict__", None)) is dict:
            return [vars(value)]
        return ()

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, content in self._filled:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(content)
        for array, content in self._arrays:
            array[...] = content

    def tensors(self) -> list[tuple[Tensor, Tensor]]:
        """Each tensor with its remembered value."""
        return [(tensor, value) for tensor, value in self._arrays if isinstance(tensor, Tensor)]

    def holders(self, ids: Collection[int]) -> Iterator[tuple[Any, Any]]:
        """Each dict or list, and the key in it, under which one of the objects with these ids is found."""
        for container, content in self._filled:
            if isinstance(container, dict | list):
                items = content.items() if isinstance(container, dict) else enumerate(content)
                yield from ((container, key) for key, item in items if id(item) in ids)

    def changed(self, but: Collection[str] = ()) -> list[str]:
        """Names for what has been set, replaced or filled since. Changes inside a tensor do not count."""
        names = []
        for container, content in (*self._filled, *((empty, ()) for empty in filter(None, self._empty))):
            if isinstance(container, dict):
                before = dict(content)
                keys = (key for key in {**before, **container} if key not in but)
                names += [str(key) for key in keys if not _same(before.get(key), container.get(key))]
            elif isinstance(container, set):
                names += ["a set"] if container != set(content) else []
            elif len(container) != len(content) or not all(map(_same, container, content)):
                names.append(f"a {type(container).__name__}")
        return names

    def reseed(self, seed: int) -> None:
        """Give the module's own generators new streams, or every visit would repeat the same draws."""
        seeding.reseed(self.generators, seed, "module generator")


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, int | float | str) and a == b)
