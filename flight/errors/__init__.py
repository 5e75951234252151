"""The errors that flight raises on purpose, and the checks that settings share."""

import difflib
import math
import reprlib
import signal
from collections.abc import Iterable
from numbers import Integral, Real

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
    """An error whose message is complete without a traceback."""


class SetupError(FlightError, ValueError):
    """A setting or an input is wrong. The message names it and gives a remedy."""


class RunError(FlightError, RuntimeError):
    """A run that had started cannot go on. Its last checkpoint is intact."""


class Interrupted(BaseException):
    """A signal stopped the run. Like KeyboardInterrupt, it passes through `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.signal = number


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word most like `word`, or nothing if none is close."""
    matches = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    known = list(choices)
    if value not in known:
        raise SetupError(
            f"{name}={value} is unknown.{nearest(str(value), known)} Choices: {', '.join(known)}."
        )


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise SetupError(f"{name}={value!r}: use a whole number, {least} or more.")
    if int(value) > (most := MOST.get(name.partition("[")[0], 2**63 - 1)):
        raise SetupError(f"{name}={reprlib.repr(value)} is too large: use {most:,} or less.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise SetupError(f"{name}={value!r}: use true or false.")


def check_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < _float(value) < math.inf:
        raise SetupError(f"{name}={reprlib.repr(value)}: use a finite number above 0.")
    check_range(name, value, 0)


def check_range(name: str, value: object, low: float, high: float = math.inf) -> None:
    """Refuse anything but a finite number from `low` to `high`, both included."""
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
