"""How errors and warnings reach the user of the command line."""

import signal
import sys
import traceback
from typing import Any

from flight.errors import FlightError, Interrupted, RunError, SetupError
from flight.files import ONLY_FROM_WRITES, WriteError


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def show_warning(message: Any, *_: Any, **__: Any) -> None:
    say(f"Warning: {message}")


def is_write_error(error: BaseException) -> bool:
    return isinstance(error, WriteError) or (isinstance(error, OSError) and error.errno in ONLY_FROM_WRITES)


def explain(error: BaseException, overwrites: bool = False) -> int:
    """Print an error and return its exit status. Only a fault in code gets a traceback."""
    if isinstance(error, OSError) and is_write_error(error):
        error = RunError(WriteError(error.errno, error.strerror, error.filename))
    if isinstance(error, Interrupted | KeyboardInterrupt):
        number = error.signal if isinstance(error, Interrupted) else signal.SIGINT
        again = "Repeat the command without --overwrite" if overwrites else "Repeat the command"
        say(f"Stopped by {signal.Signals(number).name}. {again} to continue.")
        # Job scripts requeue on 138, and macOS numbers that signal otherwise.
        return 138 if signal.Signals(number).name == "SIGUSR1" else 128 + number
    if not isinstance(error, FlightError):
        traceback.print_exception(error)
    elif isinstance(error, RunError) and error.__cause__ and not isinstance(error.__cause__, OSError):
        traceback.print_exception(error.__cause__)
    say(f"Error: {error}")
    return 2 if isinstance(error, SetupError) else 1
