"""Which of a run's settings make it the experiment that it is."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

# These change where, how fast or how visibly a run happens. Each also covers the keys below it.
INCIDENTAL = (
    "accelerator",
    "cache_mb",
    "data.cache",
    "data.download",
    "deterministic",
    "evaluate",
    "evaluate_every",
    "experiment",
    "local.compile",
    "local.loop",
    "method",
    "output",
    "progress",
    "save",
    "threads",
    "wandb",
    "workers",
)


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
    return {
        key: value
        for key, value in flatten(settings).items()
        if value is not None and not f"{key}.".startswith(dropped)
    }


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
