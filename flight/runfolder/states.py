"""Callbacks' state, under the names that a checkpoint keeps it by."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from flight.core import Callback
from flight.core.codec import map_tensors
from flight.core.describe import stored_name
from flight.core.rule import overrides
from flight.errors import SetupError

States = dict[str, dict[str, Any]]


def states_of(callbacks: Sequence[Callback]) -> States:
    """An empty state is listed too, so that it can be told from one that is missing."""
    return {name: callback.state_dict() for name, callback in _stateful(callbacks).items()}


def load_states(callbacks: Sequence[Callback], saved: Mapping[str, Any], device: torch.device) -> None:
    """Give each callback its state. Only one that leaves the results alone may start afresh."""
    stateful = _stateful(callbacks)
    unclaimed = [name.rpartition(".")[0] for name in saved if name not in stateful and saved[name]]
    for name, callback in stateful.items():
        if name in saved:
            if saved[name] or callback.state_dict():
                callback.load_state_dict(map_tensors(saved[name], lambda tensor: tensor.to(device)))
        elif callback.affects_results and (unclaimed or callback.state_dict()):
            found = f" It holds that of {', '.join(unclaimed)}." if unclaimed else ""
            raise SetupError(
                f"The checkpoint has no state for {type(callback).__name__}, which would go on from nothing."
                f"{found} If the class was renamed, give it its old name as the attribute `stored_name`. "
                "Otherwise name another `output`."
            )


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
