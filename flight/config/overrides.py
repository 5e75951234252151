"""Words of the command line, in Hydra's grammar, as (key, value) pairs and as sweeps."""

import ast
import itertools
import math
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import RangeSweep
from hydra.errors import HydraException

from flight.errors import SetupError

MOST_CELLS = 100_000
# Paths and names are taken as typed: spaces, commas, brackets and ${...} mean nothing in them.
LITERAL = re.compile(
    r"output|init|backbone\.weights|.*[._]root|data\.(cache|images|\w+_column)|wandb\.(project|entity|group|name)"
)


def parse(
    words: Sequence[str],
    *,
    verbatim: re.Pattern[str] | None = None,
    remedy: str = "Add -m to sweep over them, or write a list as [a,b].",
) -> dict[str, Any]:
    """One value for each key. `remedy` is the advice for a key that has several.

    A key that matches `verbatim` keeps its text as it is, even if that is null or in quotes.
    """
    values = _parse(words, verbatim)
    for key, choices in values.items():
        if len(choices) != 1:
            raise SetupError(f"{key} has several values. {remedy}")
    return {key: choices[0] for key, choices in values.items()}


def expand(words: Sequence[str]) -> list[dict[str, Any]]:
    """Every combination of the comma lists and ranges, the last key changing fastest."""
    values = _parse(words)
    if (cells := math.prod(map(len, values.values()))) > MOST_CELLS:
        raise SetupError(f"This sweep has {cells:,} cells. Use {MOST_CELLS:,} or fewer.")
    return [dict(zip(values, cell, strict=True)) for cell in itertools.product(*values.values())]


def _parse(words: Sequence[str], verbatim: re.Pattern[str] | None = None) -> dict[str, list[Any]]:
    values: dict[str, list[Any]] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if key.startswith("~"):
            key, equals, text = key[1:], "=", "null"
        if not equals or not key:
            raise SetupError(f"{word} is not a setting. Write KEY=VALUE, with no spaces around the sign.")
        key = key.lstrip("+")  # Hydra's way to add a key; here an unknown key is refused all the same
        if verbatim and verbatim.fullmatch(key):
            values[key] = [text]
        else:
            values[key] = [_literal(text)] if LITERAL.fullmatch(key) else _values(key, text)
    return values


def _literal(text: str) -> str | None:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    swept = "WANDB_SWEEP_ID" in os.environ  # elsewhere, None is as good a name as any
    return None if text == "null" or (swept and text == "None") else text


def _values(key: str, text: str) -> list[Any]:
    # A W&B agent writes values as Python prints them, and Hydra reads neither None nor a quoted key.
    with suppress(ValueError, SyntaxError, TypeError):
        if text.startswith(("None", "[", "{")) and repr(value := ast.literal_eval(text)) == text:
            return [value]
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        if isinstance(sweep := override.value(), RangeSweep):
            _check_range(f"{key}={text}", sweep)
        values = list(override.sweep_iterator()) if override.is_sweep_override() else [override.value()]
    except HydraException as error:
        raise SetupError(
            f"{key}={text} cannot be read. Quote text with odd characters: \"{key}='...'\"."
        ) from error
    if not values:
        raise SetupError(f"{key}={text} has no values. Give at least one.")
    return [getattr(value, "text", value) for value in values]


def _check_range(word: str, sweep: RangeSweep) -> None:
    if not sweep.step:
        raise SetupError(f"{word} has a step of 0. Give another.")
    if list(itertools.islice(sweep.range(), MOST_CELLS, MOST_CELLS + 1)):
        raise SetupError(f"{word} has too many values. A sweep may have {MOST_CELLS:,} cells.")
