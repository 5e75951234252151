"""Callbacks' state, under the names that a checkpoint keeps it by."""

import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from flight.core import Callback
from flight.core.codec import map_tensors
from flight.core.describe import content_hash, describe, stored_name
from flight.core.rule import overrides
from flight.errors import SetupError

States = dict[str, dict[str, Any]]
Owners = dict[str, str]  # under the name of each state, a hash of its callback's arguments


def states_of(callbacks: Sequence[Callback]) -> States:
    """An empty state is listed too, so that it can be told from one that is missing."""
    return {name: callback.state_dict() for name, callback in _stateful(callbacks).items()}


def owners_of(callbacks: Sequence[Callback]) -> Owners:
    return {
        name: content_hash({key: value for key, value in describe(callback).items() if value is not None})
        for name, callback in _stateful(callbacks).items()
    }


def load_states(
    callbacks: Sequence[Callback],
    deciding: Collection[Callback],
    owners: Owners,
    saved: Mapping[str, Any],
    old_owners: Owners | None,
    device: torch.device,
    named: bool,
) -> None:
    """Give each callback its state. Only one that is not `deciding` the results may start afresh.

    If the run's identity has `named` the classes, none of them can have been renamed unnoticed.
    """
    stateful = _stateful(callbacks)
    decides = {name for name, callback in stateful.items() if any(callback is each for each in deciding)}
    sources = (
        _by_position(stateful, saved) if old_owners is None else _by_arguments(owners, old_owners, decides)
    )
    unclaimed = [_kind(name) for name in saved if name not in sources.values() and saved[name]]
    for name, callback in stateful.items():
        kind = type(callback).__name__
        if name in sources:
            if (state := saved[sources[name]]) or callback.state_dict():
                callback.load_state_dict(map_tensors(state, lambda tensor: tensor.to(device)))
        elif name in decides and ((unclaimed and not named) or callback.state_dict()):
            found = f" It holds that of {', '.join(unclaimed)}." if unclaimed else ""
            raise SetupError(
                f"The checkpoint has no state for {kind}, which would go on from nothing."
                f"{found} If the class was renamed, give it its old name as the attribute `stored_name`. "
                "Otherwise name another `output`."
            )
        elif _kind(name) in unclaimed:
            warnings.warn(
                f"{kind} starts afresh: the checkpoint holds the state of one with other arguments. "
                "To go on from that state, give it those.",
                stacklevel=2,
            )


def _by_arguments(owners: Owners, saved: Owners, decides: Collection[str]) -> dict[str, str]:
    """The stored name for each present one. Those that decide have been compared already, and go by their order."""
    sources: dict[str, str] = {}
    for exact in (True, False):
        for name in owners:
            free = (old for old in saved if _kind(old) == _kind(name) and old not in sources.values())
            fitting = [old for old in free if (saved[old] == owners[name] if exact else name in decides)]
            if fitting and name not in sources:
                sources[name] = fitting[0]
    return sources


def _by_position(stateful: Collection[str], saved: Mapping[str, Any]) -> dict[str, str]:
    """For a checkpoint that does not say whose each state is."""
    now, before = Counter(map(_kind, stateful)), Counter(map(_kind, saved))
    for kind in {_kind(name) for name, state in saved.items() if state}:
        if now[kind] not in (0, before[kind]):
            raise SetupError(
                f"The run had {before[kind]} of the callback {kind} and now has {now[kind]}, and its checkpoint is "
                "too old to say whose state is whose. Continue it for a round with the same ones, in the same "
                "order. After that they may come and go."
            )
    return {name: name for name in stateful if name in saved}


def _kind(name: str) -> str:
    return name.rpartition(".")[0]


def _stateful(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """By class and not by position, so that monitors may come and go between restarts."""
    seen: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        kind = stored_name(type(callback))
        if overrides(callback, Callback, "state_dict"):
            named[f"{kind}.{seen[kind]}"] = callback
        seen[kind] += 1
    return named
