"""Signs of life on standard error while data is prepared."""

import sys
import time
from collections.abc import Generator, Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Item = TypeVar("Item")
LINE_SECONDS = 15


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def tracked(items: Iterable[Item], total: int, doing: str) -> Generator[Item, None, None]:
    """Yield `items` under a progress bar or, without a terminal, with a plain line now and then."""
    console = Console(stderr=True)
    if console.is_terminal:
        yield from track(items, doing, total=total, console=console, transient=True)
        return
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last > LINE_SECONDS:
            say(f"{doing}: {done} of {total}")
            last = time.monotonic()
        yield item
