"""Checks on data settings, and the lists that their messages quote."""

import inspect
import os
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from flight.errors import SetupError


def check_fraction(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise SetupError(f"{name}={value!r}: use a fraction, at least 0 and below 1.")


def check_unused(
    function: Callable[..., Any],
    given: Mapping[str, Any],
    group: str,
    choice: str,
    settings: Mapping[str, Sequence[str]],
) -> None:
    """Refuse a setting that was changed although only other choices read it."""
    for key, parameter in inspect.signature(function).parameters.items():
        readers = [other for other, keys in settings.items() if key in keys]
        if readers and choice not in readers and repr(given[key]) != repr(parameter.default):
            raise SetupError(
                f"{group}.{key} has no effect with {group}={choice}. "
                f"Leave it out, or use {group}={' or '.join(readers)}."
            )


def as_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        raise SetupError(f"{name}={value!r}: give a path. Quote one that looks like a number or a list.")
    return Path(os.path.abspath(os.path.expanduser(value)))


def printable(text: object) -> str:
    """Text with its control characters and undecodable bytes spelt out, so that a terminal only shows it."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter; other systems do not. Names compare in one form."""
    return unicodedata.normalize("NFC", name)


def listed(items: Iterable[object], most: int = 8) -> str:
    """The first few items, and how many more there are."""
    every = list(items)
    shown = ", ".join(printable(item) for item in every[:most])
    return shown if len(every) <= most else f"{shown} and {len(every) - most} more"
