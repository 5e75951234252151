"""The errors that flight raises on purpose, and the checks that settings share."""

import difflib
import math
import reprlib
import signal
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

__all__ = [
    "FlightError",
    "Interrupted",
    "RunError",
    "SetupError",
    "check_choice",
    "check_count",
    "check_positive",
    "check_range",
]

LARGEST = 3.4e38  # of float32
# A count must fit 64 bits, unless its setting is listed here. Beyond these, a run would hang or run out of memory.
MOST = {
    "seed": 2**256,
    "threads": 4096,
    "epochs": 10**6,
    "min_steps": 10**8,
    "local.epochs": 10**6,
    "local.steps": 10**8,
    "local.accumulate": 10**6,
    "local.lanes": 1024,
    "local.stack": 10**5,
    "aggregator.assign_steps": 10**8,
    "aggregator.assign_accumulate": 10**6,
    "augment.pad": 512,
    "partition.sizes": 10**12,
    "byzantine.classes": 10**6,
}


class FlightError(Exception):
    """The base of the errors that flight raises on purpose, whose messages are complete without a traceback."""


class SetupError(FlightError, ValueError):
    """A setting or an input is wrong, and the message names it and gives a remedy. A command exits with status 2."""


class RunError(FlightError, RuntimeError):
    """A run that had started cannot go on, and its last checkpoint is intact. A command exits with status 1."""


class Interrupted(BaseException):
    """A signal, such as Ctrl-C or a notebook's stop button, has stopped the run.

    Like KeyboardInterrupt, it passes through `except Exception`. A notebook shows it as one line. If the run has a
    folder, calling `fit` again continues it after the last completed round.

    ```python
    try:
        result = federation.fit(rounds=100)
    except flight.Interrupted as stop:
        result = stop.result
    ```

    Args:
        number: The signal's number.

    Attributes:
        signal: The signal's number.
        result: A `Result` with the metrics of the completed rounds, and the global model after the last of them. It
            is None if the run had not yet passed its start-up checks, and on any rank but 0.
    """

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.signal = number
        self.result: Any = None

    def _render_traceback_(self) -> list[str]:
        """What IPython and Jupyter show in place of a traceback."""
        if self.result is None:
            return [f"Interrupted: {self}"]
        again = " Call `fit` again, without `overwrite`, to continue." if self.result.folder else ""
        return [f"Interrupted: {self} The partial result is `sys.last_value.result`.{again}"]


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word most like `word`, or nothing if none is close."""
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Raise a `SetupError` unless a value is one of the choices. The message offers the nearest one.

    Args:
        name: What the message calls the setting, such as "aggregator.variant".
        value: The value that was given.
        choices: The words that are allowed.
    """
    known = list(choices)
    if value not in known:
        raise SetupError(
            f"{name}={value} is unknown.{nearest(str(value), known)} Choices: {', '.join(known)}."
        )


def check_count(name: str, value: object, least: int = 1) -> None:
    """Raise a `SetupError` unless a value is a whole number that is large enough and fits 64 bits.

    Args:
        name: What the message calls the setting.
        value: The value that was given. True and False do not count as numbers.
        least: The smallest value that is allowed.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SetupError(f"{name}={value!r}: use a whole number, {least} or more.")
    if int(value) > (most := MOST.get(name.partition("[")[0], 2**63 - 1)):
        raise SetupError(f"{name}={reprlib.repr(value)} is too large: use {most:,} or less.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise SetupError(f"{name}={value!r}: use true or false.")


def check_positive(name: str, value: object) -> None:
    """Raise a `SetupError` unless a value is a number above 0 that fits a 32-bit float.

    Args:
        name: What the message calls the setting.
        value: The value that was given.
    """
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < _float(value) < math.inf:
        raise SetupError(f"{name}={reprlib.repr(value)}: use a finite number above 0.")
    check_range(name, value, 0)


def check_range(name: str, value: object, low: float, high: float = math.inf) -> None:
    """Raise a `SetupError` unless a value is a finite number from `low` to `high`, both included.

    Args:
        name: What the message calls the setting.
        value: The value that was given.
        low: The smallest value that is allowed.
        high: The largest value that is allowed. By default it is the largest 32-bit float.
    """
    if not isinstance(value, Real) or not math.isfinite(_float(value)) or not low <= float(value) <= high:
        bounds = f"of {low} or more" if high == math.inf else f"from {low} to {high}"
        raise SetupError(f"{name}={reprlib.repr(value)}: use a number {bounds}.")
    if high == math.inf and float(value) > LARGEST:
        raise SetupError(f"{name}={reprlib.repr(value)} is too large for 32 bits: use {LARGEST} or less.")


def _float(value: Real) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf
