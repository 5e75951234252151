"""The names, outlines and hashes that every stored run holds. What these functions return must never change."""

import dataclasses
import hashlib
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self


class Described:
    """Remembers its constructor's arguments, which are then its settings whatever state it gathers."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._arguments = (args, kwargs)
        return self

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments by name, which a run records. This is for flight's own use."""
        args, kwargs = self._arguments
        if type(self).__init__ is object.__init__:
            return {}
        bound = inspect.signature(type(self).__init__).bind(self, *args, **kwargs)
        bound.apply_defaults()
        return dict(list(bound.arguments.items())[1:])


def stored_name(kind: Any) -> str:
    """What runs call a class. One that is renamed keeps its runs by giving its old name as `stored_name`.

    A subclass does not inherit it.
    """
    return vars(kind).get("stored_name", kind.__name__)


def outline(value: Any) -> Any:
    """A value as version 0.1.0 described it: plain data in full, and most objects by their name alone."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Path | str):
        return str(value)
    if isinstance(value, Tensor | np.ndarray):
        return f"{tuple(value.shape)} {content_hash(value)}"
    if isinstance(value, Described):
        return {**outline(value.settings()), "name": stored_name(type(value))}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: outline(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {str(key): outline(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [outline(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((outline(item) for item in value), key=json.dumps)
    if isinstance(value, type):
        return stored_name(value)
    return getattr(value, "__name__", stored_name(type(value)))


def content_hash(*values: Any) -> str:
    """A hash of tensors' and arrays' contents, and of anything else's outline."""
    state = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            state.update(f"{value.dtype}{tuple(value.shape)}".encode())
            state.update(value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray):
            state.update(repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes())
        else:
            state.update(json.dumps(outline(value), sort_keys=True).encode())
    return state.hexdigest()[:16]
