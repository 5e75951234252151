"""Which of a run's settings make it the experiment that it is."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

# These change where, how fast or how visibly a run happens. Each also covers the keys below it.
INCIDENTAL = (
    "accelerator",
    "cache_mb",
    "data.cache",
    "data.download",
    "data.literal",  # the data's fingerprint tells whether it made a difference
    "deterministic",
    "evaluate",
    "evaluate_every",
    "experiment",
    "init_run",
    "local.compile",
    "local.lanes",
    "local.loader_workers",
    "local.loop",
    "method",
    "output",
    "progress",
    "save",
    "threads",
    "wandb",
    "workers",
)
WEIGHTS_HASH = "backbone.weights_hash"
WEIGHTS_PLACES = ("init", "backbone.weights")  # for which that hash stands in
INIT_RUN = "init_run"  # the `experiment` and the `seed` of the run that `init` names
_PUBLISHED = ("mnist", "fashion_mnist", "cifar10", "cifar100")


class Composed(dict[str, Any]):
    """Settings from config files. As a Federation's `config` they stand for all its objects, built from them."""


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def essential(settings: Mapping[str, Any], without: tuple[str, ...] = ()) -> dict[str, Any]:
    """The settings that affect results, under dotted keys.

    One that is None counts as absent, so adding an optional setting leaves older runs as they were.
    """
    dropped = tuple(f"{key}." for key in INCIDENTAL + without)
    flat = flatten(settings)
    flat = {key: _unplaced(key, flat) for key in flat if not f"{key}.".startswith(dropped)}
    return {key: value for key, value in flat.items() if value is not None}


def _unplaced(key: str, flat: Mapping[str, Any]) -> Any:
    """A setting's value, but of a path to data or weights only the last part, which still tells one's own sets apart.

    A job may well find its data in another scratch folder each time it starts.
    """
    if key in WEIGHTS_PLACES and WEIGHTS_HASH in flat and isinstance(flat[key], str):
        return PurePath(flat[key]).name
    if not (key.startswith("data.") and key.endswith(("root", ".images")) and isinstance(flat[key], str)):
        return flat[key]
    return None if flat.get(f"{key.removesuffix('root')}name") in _PUBLISHED else PurePath(flat[key]).name


def digest(settings: Mapping[str, Any], without: tuple[str, ...] = ()) -> str:
    """A short hash of the settings that affect results."""
    return hashlib.sha256(json.dumps(essential(settings, without), sort_keys=True).encode()).hexdigest()[:8]


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """One line for each key whose value differs between two flat settings."""
    return [
        f"{key}: was {old.get(key)!r}, now {new.get(key)!r}"
        for key in sorted(old.keys() | new.keys())
        if old.get(key) != new.get(key)
    ]
