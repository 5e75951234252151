"""How errors and warnings reach the user of the command line."""

import signal
import sys
import traceback
from typing import Any

from flight.errors import FlightError, Interrupted, RunError, SetupError


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def show_warning(message: Any, *_: Any, **__: Any) -> None:
    say(f"Warning: {message}")


def explain(error: BaseException) -> int:
    """Print an error and return its exit status. Only a fault in code gets a traceback."""
    if isinstance(error, Interrupted | KeyboardInterrupt):
        number = error.signal if isinstance(error, Interrupted) else signal.SIGINT
        say(f"Stopped by {signal.Signals(number).name}. Repeat the command to continue.")
        return 128 + number
    if not isinstance(error, FlightError):
        traceback.print_exception(error)
    elif isinstance(error, RunError) and error.__cause__ and not isinstance(error.__cause__, OSError):
        traceback.print_exception(error.__cause__)
    say(f"Error: {error}")
    return 2 if isinstance(error, SetupError) else 1
