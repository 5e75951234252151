"""Copies of objects that wait outside memory, for this process alone."""

import io
import pickle
import tempfile
import threading
import weakref
from contextlib import suppress
from copy import deepcopy
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from flight.core.describe import content_hash

IN_MEMORY = 2**20  # bytes, up to which no file is opened
_Place = tuple[int, int]


class Shelf:
    """Holds them in a temporary file without a name, which nothing can change and no kill leaves behind.

    Equal tensors are written once. Classes and functions are kept as they are, as `deepcopy` keeps them.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY, prefix="flight-models-")  # noqa: SIM115
        self.close = weakref.finalize(self, _discard, self._file)
        self._lock = threading.Lock()
        self._places: dict[int, _Place] = {}
        self._tensors: dict[str, _Place] = {}
        self._in_memory: dict[int, Any] = {}

    def put(self, key: int, value: Any) -> None:
        """The caller gives the value up."""
        try:
            content = self._pickled(value)
        except OSError:
            raise
        except Exception:  # a few layers can be copied but not pickled
            content = self._pickled(value, whole=True)
        self._places[key] = self._write(content)

    def get(self, key: int) -> Any:
        """A new copy of what was put."""
        loaded: dict[int, Any] = {}

        def load(reference: tuple[int, _Place | None]) -> Any:
            identity, place = reference
            if identity not in loaded and place is not None:
                loaded[identity] = torch.load(io.BytesIO(self._read(place)), weights_only=False)
            elif identity not in loaded:
                kept = self._in_memory[identity]
                loaded[identity] = kept if isinstance(kept, ModuleType) else deepcopy(kept)
            return loaded[identity]

        reader = type("Reader", (pickle.Unpickler,), {"persistent_load": staticmethod(load)})
        return reader(io.BytesIO(self._read(self._places[key]))).load()

    def _pickled(self, value: Any, whole: bool = False) -> bytes:
        alive = []  # so that no two tensors have one id

        def refer(part: Any) -> tuple[int, _Place | None] | None:
            if whole and part is not value:  # the reference itself
                return None
            if not whole and isinstance(part, Tensor):
                alive.append(part)
                return id(part), self._tensor(part)
            copies_itself = hasattr(type(part), "__deepcopy__") and not isinstance(
                part, np.ndarray | nn.Module
            )
            if whole or copies_itself or isinstance(part, type | FunctionType | ModuleType):
                self._in_memory[id(part)] = part
                return id(part), None
            return None

        hooks = {"persistent_id": staticmethod(refer), "reducer_override": staticmethod(_method)}
        type("Writer", (pickle.Pickler,), hooks)(content := io.BytesIO()).dump(value)
        return content.getvalue()

    def _tensor(self, tensor: Tensor) -> _Place:
        key = content_hash(tensor, type(tensor), tensor.stride(), tensor.requires_grad, vars(tensor))
        if key not in self._tensors:
            torch.save(tensor, content := io.BytesIO())
            self._tensors[key] = self._write(content.getvalue())
        return self._tensors[key]

    def _write(self, content: bytes) -> _Place:
        start = self._file.seek(0, io.SEEK_END)
        self._file.write(content)
        self._file.flush()
        return start, len(content)

    def _read(self, place: _Place) -> bytes:
        with self._lock:
            self._file.seek(place[0])
            return self._file.read(place[1])


def _method(part: Any) -> Any:
    """Pickle would look a bound method up by its name, and miss one that was attached to the instance."""
    return (MethodType, (part.__func__, part.__self__)) if type(part) is MethodType else NotImplemented


def _discard(file: Any) -> None:
    with suppress(OSError):  # what could not be written is tried once more on closing
        file.close()
