"""Picking runs by their settings."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from flight.analysis.labels import OPTIONAL, text
from flight.errors import SetupError, nearest
from flight.runfolder.record import Record, is_number
from flight.runfolder.settings import flatten


def select(records: Sequence[Record], wanted: Mapping[str, Any]) -> list[Record]:
    """The runs that match every key. A list stands for any of its items, and None for unset."""
    configs = [flatten(record.config) for record in records]
    known = {key for config in configs for key in config}
    keep = [True] * len(records)
    for name, choice in wanted.items():
        key = name if name in known else f"{name}.name"
        if key not in known:
            offers = {key.removesuffix(".name") for key in known}
            raise SetupError(f"No run has the setting {name}.{nearest(name, offers)}")
        values = [config.get(key) for config in configs]
        choices = list(choice) if isinstance(choice, list | tuple | set | range) else [choice]
        if key.removesuffix(".name") in OPTIONAL:
            choices = [None if one == "none" else one for one in choices]
        for one in choices:
            # A misspelt item would otherwise just drop a row from the table.
            if not any(_matches(value, one) for value in values):
                raise SetupError(
                    f"No run has {name}={one}. They have: {', '.join(sorted(set(map(text, values))))}."
                )
        keep = [
            kept and any(_matches(value, one) for one in choices)
            for kept, value in zip(keep, values, strict=True)
        ]
    if not any(keep):
        raise SetupError(
            f"No run has all of {', '.join(f'{name}={choice}' for name, choice in wanted.items())}."
        )
    return [record for record, kept in zip(records, keep, strict=True) if kept]


def _matches(value: Any, choice: Any) -> bool:
    """Compare by value, reading a choice that was typed as text as the kind that the setting has."""
    if not isinstance(choice, str) or isinstance(value, str):
        return bool(value == choice)
    if is_number(value):
        try:
            return bool(float(choice) == value)
        except ValueError:
            return False
    return choice.lower() in (text(value), json.dumps(value, default=str))
