"""Which class a table gives each row: from one column, or from one-hot columns."""

import re
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any

from flight.data.checks import composed, listed, printable
from flight.data.sources.columns import Header, key_of
from flight.data.sources.table import Rows, cells_of
from flight.errors import SetupError

# Headers as `key_of` leaves them.
_PUBLISHED = re.compile(
    r"dx|diagnosis|breed|species|(class|label|category)(id|name)|finding(s|labels?)?|tags"
)
_NO_LABEL = re.compile(r".*(id|name|url|date|fold)|(patient|subject|unnamed|index|age|sex|gender).*|")
_FACT = re.compile(r"(is|has|was)[-_ ].+|sex|gender|(fe)?male|smoker|fold|flag.*", re.IGNORECASE)
_PLURAL = re.compile(r".*(labels|tags|findings|classes|categories)")
_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, **dict.fromkeys(("", "na", "n/a", "nan"))}
_ONE_CLASS = "flight gives each image one class"


def read_labels(
    path: Path, header: Header, body: Rows, named: str | None, published: bool, literal: bool
) -> tuple[list[str], list[int]]:
    """Each row's label, blank if it has none, and the columns that gave them.

    In a `published` table, one of ids or whose images had to be looked up, more headers count as the label's.
    """
    column = header.columns.get("label")
    if column is None and named is None and not literal:
        likely = [each for each in header.unused if _PUBLISHED.fullmatch(key_of(header.cells[each]))]
        if not likely and len(flags := _flags(path, header, body, published)) > 1:
            return _one_hot(path, header, body, flags), list(flags)
        if published and len(likely) > 1:
            raise SetupError(
                f"{printable(path)}: each of {listed(header.cells[each] for each in likely)} could be the label "
                "column. Set data.label_column."
            )
        if published:
            column = likely[0] if likely else _only_other(header, body)
    if column is None:
        return [""] * len(body), []
    labels = list(map(composed, cells_of(body, column)))
    if not literal and (several := _with_several(set(labels) - {""}, key_of(header.cells[column]))):
        number, label = next(
            (number, label) for (number, _), label in zip(body, labels, strict=True) if label in several
        )
        raise SetupError(
            f"{printable(path)} is a multi-label table: in row {number}, {printable(header.cells[column])} is "
            f"{printable(label)}, and {_ONE_CLASS}. Name a column of single labels in data.label_column, or set it "
            "to none to train without labels. If such a cell is one class, set data.literal=true."
        )
    return labels, [column]


def _only_other(header: Header, body: Rows) -> int | None:
    """The one column beside the ids, as in id,has_cactus, if its values repeat as classes do."""
    others = [column for column in header.unused if not _NO_LABEL.fullmatch(key_of(header.cells[column]))]
    alone = len(others) == 1 and 1 < len(set(cells_of(body, others[0]))) <= len(body) / 2
    return others[0] if alone else None


def _flags(path: Path, header: Header, body: Rows, published: bool) -> dict[int, list[float | None]]:
    """The columns of 1, 0, -1 and blanks, if at least two of them have a 1. A stray word among them is refused.

    Facts such as is_male are left out, unless they complete a one-hot row or are all that a published table has.
    """
    flags = {}
    for column in header.unused:
        values = list(map(_value, cells_of(body, column)))
        kinds = Counter(type(value) for value in values)
        numbers = {value for value in values if isinstance(value, float)}
        if header.cells[column] and numbers <= {-1, 0, 1} and kinds[float] > 3 * kinds[str]:
            flags[column] = values
    if not all(row.count(1) == 1 for row in zip(*flags.values(), strict=True) if set(row) != {None}):
        findings = {
            column: values for column, values in flags.items() if not _FACT.fullmatch(header.cells[column])
        }
        flags = findings if len(findings) > 1 or not published else flags
    if sum(1 in values for values in flags.values()) < 2:
        return {}
    for column, values in flags.items():
        for (number, _), value in zip(body, values, strict=True):
            if isinstance(value, str):
                raise SetupError(
                    f"{printable(path)}, row {number}: {printable(header.cells[column])} is {printable(value)}, in a "
                    "column of 0 and 1. Mend it, or set data.label_column if these columns are not the labels."
                )
    return flags


@lru_cache(maxsize=1024)
def _value(cell: str) -> Any:
    """A number, None for a gap, or else the text."""
    try:
        return _WORDS[cell.lower()] if cell.lower() in _WORDS else float(cell.replace(",", "."))
    except ValueError:
        return cell


def _one_hot(path: Path, header: Header, body: Rows, flags: dict[int, list[float | None]]) -> list[str]:
    names = [composed(header.cells[column]) for column in flags]
    rows = {number: values for (number, _), *values in zip(body, *flags.values(), strict=True)}
    marked = {
        number: [name for name, value in zip(names, values, strict=True) if value]
        for number, values in rows.items()
    }
    remedy = (
        f"Set data.label_column to one of {listed(names, 20)} to tell that column's values apart, "
        "or to none to train without labels. data.literal=true passes over these columns too."
    )
    for number, classes in marked.items():
        if len(classes) > 1 or -1 in rows[number]:
            raise SetupError(
                f"{printable(path)} is a multi-label table: row {number} marks {listed(classes)}"
                f"{' (-1 is uncertain)' * (-1 in rows[number])}, and {_ONE_CLASS}. {remedy}"
            )
    for number, classes in marked.items():
        if not classes and 0 in rows[number]:
            raise SetupError(
                f"{printable(path)} is a multi-label table, or a one-hot table that lacks a class: row {number} has "
                f"a 1 in no column. Add a column for such rows, or leave their cells blank if they have no "
                f"label. {remedy}"
            )
    return [classes[0] if classes else "" for classes in marked.values()]


def _with_several(labels: set[str], header: str) -> set[str]:
    """The cells that list several labels, as their parts are labels of other rows too.

    A comma or a space is also common within one name, so those need more evidence.
    """
    plural = bool(_PLURAL.fullmatch(header))
    for separator in "|;, ":
        split = {
            label: set(filter(None, (part.strip("[]'\" ") for part in label.split(separator))))
            for label in labels
        }
        alone = {part for parts in split.values() if len(parts) == 1 for part in parts}
        if header == "tags" or (plural and separator != " "):
            uses = Counter(part for parts in split.values() for part in parts)
            alone = {part for part, count in uses.items() if count > 1}
        enough = any if separator in "|;" else all
        several = {
            label
            for label, parts in split.items()
            if len(parts) > 1 and enough(part in alone for part in parts)
        }
        if len(several) > (separator == " " and not plural):
            return several
    return set()
