"""A table of paths, and optionally labels, clients and splits, as a listing of images."""

import os
import posixpath
import re
import unicodedata
from collections import Counter
from itertools import zip_longest
from pathlib import Path

from flight.data.checks import composed, listed, printable
from flight.data.sources import table
from flight.data.sources.columns import Header, Named, find_header
from flight.data.sources.listing import Entry, Listing, split_named
from flight.errors import SetupError

MOST_PROBLEMS = 30
_SPLIT_FLAG = re.compile(r"is[-_ ]?(train|training|val|valid|validation|test)", re.IGNORECASE)
Rows = list[tuple[int, list[str]]]


def read_manifest(path: Path, encoding: str | None = None, named: Named | None = None) -> Listing:
    """Every cell stays text, and only a blank label means unlabelled. All bad rows are refused at once."""
    named = named or {}
    text, read_as = table.read_text(path, encoding)
    header = find_header(text, path, named)
    body = [
        (number, cells)
        for number, cells in table.rows(text, header.delimiter, path)
        if number > header.row and not header.repeated_by(cells)
    ]
    if not body:
        raise SetupError(f"{printable(path)} lists no image under its header in row {header.row}. Add some.")
    no_splits = "split" not in header.columns and named.get("split") is None
    if no_splits:
        _refuse_unread_splits(path, header, body)
    entries, repeats = _entries(path, header, body)

    used = {role: header.cells[column] for role, column in header.columns.items()}
    unused = [header.cells[column] for column in header.unused if header.cells[column]]
    splits = Counter(entry.split for entry in entries)
    counts = ", ".join(f"{splits[split]} {split}" for split in ("train", "val", "test") if splits[split])
    report = [
        f"Data: {printable(path)}",
        f"Manifest: {len(entries)} images" + (f": {counts}" if "split" in used else ""),
        f"Columns: {listed(f'{role} from {name}' for role, name in used.items())}"
        + (f"; not read: {listed(unused)}" if unused else ""),
    ]
    if unused and "label" not in used and named.get("label") is None:
        report.append("Warning: no column is read as the label. If one holds it, set data.label_column.")
    if no_splits and (folders := _split_folders(entries)):
        report.append(
            f"Warning: the images in the folders {listed(folders)} are pooled. "
            "A split column would keep them apart."
        )
    if encoding is None and not text.isascii():
        report.append(f"The manifest is read as {read_as}. If names look wrong, set data.encoding.")
    if repeats:
        report.append(f"{len(repeats)} rows repeat earlier ones and count once: {listed(repeats)}")
    return Listing(path.parent, entries, report, {"columns": used, "repeated_rows": repeats})


def _entries(path: Path, header: Header, body: Rows) -> tuple[list[Entry], list[int]]:
    filled = {
        role: column
        for role, column in header.columns.items()
        if any(column < len(cells) and cells[column] for _, cells in body)
    }
    base = str(path.parent)
    entries: dict[str, Entry] = {}
    problems, repeats = [], []
    for number, cells in body:
        values = {role: cells[column] if column < len(cells) else "" for role, column in filled.items()}
        if problem := _problem(values, cells, header):
            problems.append(f"row {number}: {problem}")
            continue
        label, client = (composed(values.get(role, "")) or None for role in ("label", "client"))
        split = split_named(values.get("split", "train")) or ""
        entry = Entry(_locate(values["path"], base), label, client, split, number)
        first = entries.setdefault(entry.file, entry)
        if first._replace(row=number) != entry:
            problems.append(
                f"row {number}: {entry.file} is also in row {first.row}, with other values. Keep one."
            )
        elif first is not entry:
            repeats.append(number)
    if problems:
        lines = [f"  {printable(problem)}" for problem in problems[:MOST_PROBLEMS]]
        if len(problems) > MOST_PROBLEMS:
            lines.append(f"  and {len(problems) - MOST_PROBLEMS} more")
        raise SetupError("\n".join([f"Mend these rows of {printable(path)}:", *lines]))
    return list(entries.values()), repeats


def _problem(values: dict[str, str], cells: list[str], header: Header) -> str | None:
    if len(cells) > len(header.cells):
        return (
            f"{len(cells)} cells under a header of {len(header.cells)}. "
            f"Name every column, and quote any cell that holds {header.delimiter!r}."
        )
    if not values.get("path"):
        return "the path is blank."
    if any("\n" in value for value in values.values()):
        return "a cell runs over several lines. Look for a stray quotation mark."
    split = split_named(values.get("split", "train"))
    if split is None:
        return (
            f"the split is {values['split'] or 'blank'}. Use train, val or test, or data.split_column=none."
        )
    if split == "train" and values.get("client") == "":
        return "the client is blank. Fill it in, or set data.client_column=none."
    return None


def _locate(written: str, base: str) -> str:
    """The path from the manifest's folder, with its accents in the form that the disk has."""
    file = posixpath.normpath(written.replace("\\", "/")).removeprefix(base.rstrip("/") + "/")
    if file.isascii():
        return file
    forms = (file, composed(file), unicodedata.normalize("NFD", file))
    return next((form for form in forms if os.path.exists(os.path.join(base, form))), composed(file))


def _refuse_unread_splits(path: Path, header: Header, body: Rows) -> None:
    """Passing over a column of splits would train on the test images."""
    for column in header.unused:
        values = {cells[column] for _, cells in body if column < len(cells)} - {""}
        is_flag = len(values) > 1 and _SPLIT_FLAG.fullmatch(header.cells[column])
        if is_flag or len(set(map(split_named, values)) - {None}) > 1:
            name = printable(header.cells[column] or f"number {column + 1}")
            raise SetupError(
                f"{printable(path)}, row {header.row}: column {name} holds {listed(sorted(values))}. "
                "If these are splits, write them as train, val or test, and call the column split or name "
                "it in data.split_column; data.split_column=none trains on every row."
            )


def _split_folders(entries: list[Entry]) -> list[str]:
    """The folders at one depth of the paths that are named as different splits."""
    parents = {entry.file.rpartition("/")[0] for entry in entries}
    for level in zip_longest(*(parent.split("/") for parent in parents), fillvalue=""):
        names = sorted(filter(split_named, set(level)))
        if len(set(map(split_named, names))) > 1:
            return names
    return []
