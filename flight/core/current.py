"""Tells a module whose visit it is in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class CurrentVisit(NamedTuple):
    """`client` is None while the global model is scored. Rounds count from 1, and round 0 only scores."""

    client: int | None
    round: int


class Guarded:
    """Stands for the visit in a step that serves several. It has the `known` facts, and refuses the others."""

    def __init__(self, refuse: Callable[[str], Any], **known: int) -> None:
        vars(self).update(known, _refuse=refuse)

    def __getattr__(self, name: str) -> Any:
        if name not in CurrentVisit._fields:
            raise AttributeError(name)
        return self._refuse(f"its step reads current_visit().{name}")


_current: ContextVar[Any] = ContextVar("current visit", default=None)


def current_visit() -> CurrentVisit | None:
    """Tell a module, in its own steps and hooks, for which client and round it is being trained or scored.

    Returns:
        A named pair of `client` and `round`, or None outside a visit. `client` is None while the global model is
        scored. Training starts in round 1, and round 0 only scores.
    """
    return _current.get()


@contextmanager
def during(visit: CurrentVisit | Guarded | None) -> Iterator[None]:
    token = _current.set(visit)
    try:
        yield
    finally:
        _current.reset(token)
