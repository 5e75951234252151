"""The files of a folder or manifest, with what is known of each before it is opened."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from flight.data.checks import composed

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SET = re.compile(r"[-_ ]?(set|data|images)$")


class Entry(NamedTuple):
    """`file` has forward slashes and starts from the listing's base. `row` is its row in a manifest."""

    file: str
    label: str | None = None
    site: str | None = None
    split: str = "train"
    row: int | None = None
    group: str | None = None


@dataclass
class Listing:
    """`doubt` is the refusal to give unless the caller asks for sites, which would settle the layout.

    `advice` says where a missing file may be.
    """

    base: Path
    entries: list[Entry]
    report: list[str] = field(default_factory=list)
    record: dict[str, Any] = field(default_factory=dict)
    doubt: str | None = None
    advice: Callable[[str], str] | None = None


def split_named(name: str) -> str | None:
    """train, val or test, if `name` is one of their usual names in any letter case."""
    return SPLITS.get(_SET.sub("", unicodedata.normalize("NFKC", name).strip().casefold()))


def splits_within(name: str) -> set[str]:
    """The splits that are words of `name`, as in seg_train, val2017 or TestImages."""
    return {
        SPLITS[word] for word in map(str.lower, re.findall("[A-Z]?[a-z]+|[A-Z]+", name)) if word in SPLITS
    }


def file_order(file: str) -> tuple[str, ...]:
    """A sorting key that depends on neither the file system nor, short of a tie, the extension."""
    *folders, name = composed(file).split("/")
    return "\0".join(folders), name.rpartition(".")[0] or name, name, file
