"""Which of a data set's methods may be believed.

A subclass inherits shortcuts, such as `get_batch`, that know nothing of what it overrides, and a wrapper may
forward them from the set that it wraps. So a method speaks for a data set only if no reader was defined after it.
"""

import math
from functools import lru_cache
from typing import Any

from torch.utils.data import Dataset

from flight.errors import SetupError

READERS = ("get_batch", "__getitems__", "__getitem__")


def reader(data: Any) -> str:
    """The name of the method that gives a data set's examples: of the READERS, the one defined last."""
    if callable(getattr(data, "get_batch", None)) and not _outdated(data):
        return "get_batch"
    many = callable(getattr(data, "__getitems__", None))
    return (
        "__getitems__"
        if many and _distance(data, "__getitems__") <= _distance(data, "__getitem__")
        else "__getitem__"
    )


def gives_items(kind: type) -> bool:
    return getattr(kind, "__getitem__", Dataset.__getitem__) is not Dataset.__getitem__


def _outdated(data: Any) -> bool:
    """Whether `get_batch` stands for other items than those that the data set now gives."""
    batches, items = _distance(data, "get_batch"), min(_distance(data, name) for name in READERS[1:])
    if batches <= items or not gives_items(type(data)):
        return False
    if batches == math.inf:
        return True
    parent = type(data).__mro__[int(batches)]
    if gives_items(parent) and "__getitem__" not in vars(parent):
        raise SetupError(
            f"{type(data).__name__} changes the items, and its parent {parent.__name__} the batches, so either "
            f"would leave out the other. Give {type(data).__name__} a get_batch that does both."
        )
    return gives_items(parent)  # without items of its own, it can only be asking the subclass for them


def speaks_for(data: Any, name: str) -> bool:
    """Whether an attribute was defined in knowledge of the way in which the data set is read."""
    return hasattr(data, name) and _distance(data, name) <= _distance(data, reader(data))


def reads_as(data: Any, kind: type) -> bool:
    """Whether it is a `kind` that has left all reading to that class."""
    return type(data) is kind or (
        isinstance(data, kind)
        and all(_distance(data, name) >= type(data).__mro__.index(kind) for name in (*READERS, "__len__"))
    )


def _distance(data: Any, name: str) -> float:
    """How far up an attribute is defined: -1 on the object, 0 in its class, and infinite if only forwarded."""
    return -1 if name in getattr(data, "__dict__", ()) else _in_class(type(data), name)  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _in_class(kind: type, name: str) -> float:
    return next((step for step, owner in enumerate(kind.__mro__) if name in vars(owner)), math.inf)
