"""A table of paths, and optionally labels, clients, splits and groups, as a listing of images."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path

from flight.data.checks import composed, listed, printable
from flight.data.sources import table
from flight.data.sources.columns import Header, Named, find_header, key_of
from flight.data.sources.labelling import read_labels
from flight.data.sources.listing import Entry, Listing, split_named
from flight.data.sources.locating import Located, Search, as_written
from flight.data.sources.table import Rows, cells_of
from flight.errors import SetupError

MOST_PROBLEMS = 30
_SPLIT_FLAG = re.compile(r"is[-_ ]?(train|training|val|valid|validation|test)", re.IGNORECASE)
_GROUP = re.compile(r"(patient|subject|participant|person|lesion|case|study|slide|group)(id)?")


def read_manifest(
    path: Path,
    encoding: str | None = None,
    named: Named | None = None,
    search: Search | None = None,
    literal: bool = False,
) -> Listing:
    """Every cell stays text, and only a blank label means unlabelled. All bad rows are refused at once.

    Without `search`, the paths are taken as written. If `literal`, so is the label column, and no other gives labels.
    """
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
    written = cells_of(body, header.columns["path"])
    if search is None:
        located = Located(path.parent, as_written(written, path.parent))
    else:
        stated = cells_of(body, header.columns["split"]) if "split" in header.columns else [""] * len(body)
        located = search.locate(path, written, list(map(split_named, stated)))
    published = header.of_ids or located.note is not None
    labels, sources = read_labels(path, header, body, named.get("label"), published, literal)
    if len(sources) == 1:
        header = replace(header, columns={**header.columns, "label": sources[0]})
    entries, repeats = _entries(path, header, body, located.files, labels)

    used = {role: header.cells[column] for role, column in header.columns.items()}
    if len(sources) > 1:
        used["label"] = f"the one-hot columns {' '.join(header.cells[column] for column in sources)}"
    unused = [
        header.cells[column] for column in header.unused if header.cells[column] and column not in sources
    ]
    splits = Counter(entry.split for entry in entries)
    counts = ", ".join(f"{splits[split]} {split}" for split in ("train", "val", "test") if splits[split])
    report = [
        f"Data: {printable(path)}",
        f"Manifest: {len(entries)} images" + (f": {counts}" if "split" in used else ""),
        f"Columns: {listed(f'{role} from {name}' for role, name in used.items())}"
        + (f"; not read: {listed(unused)}" if unused else ""),
    ]
    if located.note:
        report.append(located.note)
    if named.get("group") is None and (groups := _likely_groups(header, body)):
        report.append(
            f"Warning: some images share their {listed(groups)}, and may land on both sides of a split. "
            f"data.group_column={printable(groups[0])} keeps them together."
        )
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
    record = {"columns": used, "repeated_rows": repeats}
    advice = None if search is None else partial(search.advice, path)
    return Listing(located.base, entries, report, record, advice=advice)


def _entries(
    path: Path, header: Header, body: Rows, files: list[str], labels: list[str]
) -> tuple[list[Entry], list[int]]:
    filled = {
        role: column
        for role, column in header.columns.items()
        if any(column < len(cells) and cells[column] for _, cells in body)
    }
    entries: dict[str, Entry] = {}
    problems, repeats = [], []
    for (number, cells), file, label in zip(body, files, labels, strict=True):
        values = {role: cells[column] if column < len(cells) else "" for role, column in filled.items()}
        if problem := _problem(values, cells, header):
            problems.append(f"row {number}: {problem}")
            continue
        client, group = (composed(values.get(role, "")) or None for role in ("client", "group"))
        split = split_named(values.get("split", "train")) or ""
        entry = Entry(file, label or None, client, split, number, group)
        first = entries.setdefault(entry.file, entry)
        if first._replace(row=number) != entry:
            relabelled = first._replace(row=number, label=entry.label) == entry
            cause = (
                "another label, and multi-label tables are not supported" if relabelled else "other values"
            )
            problems.append(f"row {number}: {entry.file} is also in row {first.row}, with {cause}. Keep one.")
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


def _likely_groups(header: Header, body: Rows) -> list[str]:
    """The unread columns in which patients or the like repeat."""
    named = (column for column in header.unused if _GROUP.fullmatch(key_of(header.cells[column])))
    filled = {header.cells[column]: list(filter(None, cells_of(body, column))) for column in named}
    return [name for name, cells in filled.items() if len(set(cells)) < len(cells)]
