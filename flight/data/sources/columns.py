"""Finding a manifest's header, and which of its columns holds what."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from flight.data.checks import composed, listed, printable
from flight.data.sources import table
from flight.data.sources.scan import SUPPORTED
from flight.errors import SetupError, nearest

HEADER_WITHIN = 50
# Headers as `key_of` leaves them. A role's own name wins over the others.
USUAL = {
    "path": (
        *("path", "file", "filename", "filepath", "image", "img"),
        *("imagepath", "imgpath", "imagefile", "imagename"),
    ),
    "label": ("label", "labels", "class", "classname", "category", "target"),
    "client": ("client", "clientid", "site", "siteid"),
    "split": ("split", "subset", "set"),
    "group": (),
}
# For want of those, the headers of ids that stand for files, the surer ones first.
_IDS = (
    (
        "imageid",
        "imgid",
        "imageindex",
        "isicid",
        "idcode",
        "fileid",
        "photoid",
        "fname",
        "images",
        "imageids",
    ),
    ("id", "name"),
)
# The header that the user named for each role. None leaves it to the usual names, and "none" reads nothing.
Named = Mapping[str, str | None]


@dataclass(frozen=True)
class Header:
    row: int
    delimiter: str
    cells: list[str]
    columns: dict[str, int]
    of_ids: bool = False

    @property
    def unused(self) -> list[int]:
        return [column for column in range(len(self.cells)) if column not in self.columns.values()]

    def repeated_by(self, cells: list[str]) -> bool:
        return len(cells) == len(self.cells) and all(
            key_of(one) == key_of(other) for one, other in zip(cells, self.cells, strict=True)
        )


def find_header(text: str, path: Path, named: Named) -> Header:
    """Of the rows above the first image, the one that names a path column and the most other roles."""
    if named.get("path") == "none":
        raise SetupError("data.path_column=none: a manifest needs its paths. Name their column.")
    wanted = {role: USUAL[role] if named.get(role) is None else (key_of(str(named[role])),) for role in USUAL}
    tiers = (wanted["path"], *(_IDS if named.get("path") is None else ()))
    opening = text[: 2**16]
    candidates, widest = [], [""]
    for delimiter in table.delimiters(text):
        for number, cells in islice(table.rows(opening, delimiter, path, strict=False), HEADER_WITHIN):
            keys = set(map(key_of, cells))
            roles = [role for role in USUAL if role != "path" and keys.intersection(wanted[role])]
            if any(os.path.splitext(cell)[1].lower() in SUPPORTED for cell in cells):
                break
            widest = max(widest, cells, key=len)
            for tier, names in enumerate(tiers):
                if keys.intersection(names):
                    candidates.append((not tier, len(roles), len(cells), -tier, -number, delimiter, cells))
    if not candidates:
        seen = f" It has {listed(widest, 20)}." if any(widest) else ""
        raise SetupError(
            f"{printable(path)} has no header with a column called {named.get('path') or 'path'}.{seen} "
            "Add a first row such as path,label or set data.path_column."
        )
    *_, tier, negated, delimiter, cells = max(candidates, key=lambda candidate: candidate[:5])
    usual = {**USUAL, "path": tiers[-tier]}
    where = f"{printable(path)}, row {-negated}"
    found = {role: _column(role, named.get(role), usual[role], cells, where) for role in USUAL}
    taken = {found[role] for role in USUAL if named.get(role) is not None and role != "group"}
    columns = {
        role: column
        for role, column in found.items()
        if column is not None and (role == "path" or named.get(role) is not None or column not in taken)
    }
    return Header(-negated, delimiter, cells, columns, of_ids=bool(tier))


def _column(role: str, name: str | None, usual: tuple[str, ...], cells: list[str], where: str) -> int | None:
    if name == "none":
        return None
    keys = list(map(key_of, cells))
    if name is not None:
        matches = [column for column, cell in enumerate(cells) if composed(cell) == composed(str(name))]
        matches = matches or [column for column, key in enumerate(keys) if key == key_of(str(name))]
        if not matches:
            raise SetupError(
                f"{where}: data.{role}_column={name} is not among {listed(cells, 20)}."
                + printable(nearest(str(name), cells))
            )
    else:
        matches = [column for column, key in enumerate(keys) if key == role and key in usual]
        matches = matches or [column for column, key in enumerate(keys) if key in usual]
    if len(matches) > 1:
        raise SetupError(
            f"{where}: each of {listed(cells[column] for column in matches)} could be the {role} column. "
            f"Rename all but one, or set data.{role}_column."
        )
    return matches[0] if matches else None


def key_of(header: str) -> str:
    return re.sub(r"[\W_]+", "", composed(header).casefold())
