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
# Headers as `_key` leaves them. A role's own name wins over the others.
USUAL = {
    "path": (
        *("path", "file", "filename", "filepath", "image", "img"),
        *("imagepath", "imgpath", "imagefile", "imagename"),
    ),
    "label": ("label", "labels", "class", "classname", "category", "target"),
    "client": ("client", "clientid", "site", "siteid"),
    "split": ("split", "subset", "set"),
}
# The header that the user named for each role. None leaves it to the usual names, and "none" reads nothing.
Named = Mapping[str, str | None]


@dataclass(frozen=True)
class Header:
    row: int
    delimiter: str
    cells: list[str]
    columns: dict[str, int]

    @property
    def unused(self) -> list[int]:
        return [column for column in range(len(self.cells)) if column not in self.columns.values()]

    def repeated_by(self, cells: list[str]) -> bool:
        return len(cells) == len(self.cells) and all(
            _key(one) == _key(other) for one, other in zip(cells, self.cells, strict=True)
        )


def find_header(text: str, path: Path, named: Named) -> Header:
    """Of the rows above the first image, the one that names a path column and the most other roles."""
    if named.get("path") == "none":
        raise SetupError("data.path_column=none: a manifest needs its paths. Name their column.")
    wanted = {role: USUAL[role] if named.get(role) is None else (_key(str(named[role])),) for role in USUAL}
    opening = text[: 2**16]
    candidates, widest = [], [""]
    for delimiter in table.delimiters(text):
        for number, cells in islice(table.rows(opening, delimiter, path, strict=False), HEADER_WITHIN):
            keys = set(map(_key, cells))
            roles = [role for role in USUAL if keys.intersection(wanted[role])]
            if any(os.path.splitext(cell)[1].lower() in SUPPORTED for cell in cells):
                break
            widest = max(cells, widest, key=len)
            if "path" in roles:
                candidates.append((len(roles), len(cells), -number, delimiter, cells))
    if not candidates:
        seen = f" It has {listed(widest)}." if any(widest) else ""
        raise SetupError(
            f"{printable(path)} has no header with a column called {named.get('path') or 'path'}.{seen} "
            "Add a first row such as path,label or set data.path_column."
        )
    *_, negated, delimiter, cells = max(candidates, key=lambda candidate: candidate[:3])
    where = f"{printable(path)}, row {-negated}"
    found = {role: _column(role, named.get(role), cells, where) for role in USUAL}
    taken = {found[role] for role in USUAL if named.get(role) is not None}
    columns = {
        role: column
        for role, column in found.items()
        if column is not None and (role == "path" or named.get(role) is not None or column not in taken)
    }
    return Header(-negated, delimiter, cells, columns)


def _column(role: str, name: str | None, cells: list[str], where: str) -> int | None:
    if name == "none":
        return None
    keys = list(map(_key, cells))
    if name is not None:
        matches = [column for column, cell in enumerate(cells) if composed(cell) == composed(str(name))]
        matches = matches or [column for column, key in enumerate(keys) if key == _key(str(name))]
        if not matches:
            raise SetupError(
                f"{where}: data.{role}_column={name} is not among {listed(cells, 20)}."
                + printable(nearest(str(name), cells))
            )
    else:
        matches = [column for column, key in enumerate(keys) if key == role]
        matches = matches or [column for column, key in enumerate(keys) if key in USUAL[role]]
    if len(matches) > 1:
        raise SetupError(
            f"{where}: each of {listed(cells[column] for column in matches)} could be the {role} column. "
            f"Rename all but one, or set data.{role}_column."
        )
    return matches[0] if matches else None


def _key(header: str) -> str:
    return re.sub(r"[\W_]+", "", composed(header).casefold())
