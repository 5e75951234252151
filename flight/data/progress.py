"""Signs of life on standard error while data is prepared."""

import sys
from collections.abc import Generator, Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")
SECONDS = 2  # before a bar appears, and between its updates, which a log file keeps


def say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def tracked(items: Iterable[Item], total: int, doing: str) -> Generator[Item, None, None]:
    """Yield `items` under a progress bar, if they take long enough for one."""
    yield from tqdm(items, desc=doing, total=total, mininterval=SECONDS, delay=SECONDS, leave=False)
