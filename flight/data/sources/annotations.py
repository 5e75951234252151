"""The labels that Tiny ImageNet keeps in a text file beside its val images."""

from collections import Counter
from functools import cache
from pathlib import Path

from flight.data.checks import composed, printable
from flight.data.sources.listing import Entry
from flight.data.sources.table import read_text

NAME = "val_annotations.txt"


def annotated(root: Path, entries: list[Entry], notes: list[str]) -> list[Entry]:
    """Label the val images that such a file, in their folder or the one above, gives a training class."""
    classes = {entry.label for entry in entries if entry.split == "train"} - {None}
    used, missed = Counter[Path](), Counter[Path]()

    @cache
    def table_of(folder: str) -> tuple[Path, dict[str, str]] | None:
        for path in (root / folder / NAME, (root / folder).parent / NAME):
            if path.is_file():
                rows = (composed(line).split("\t") for line in read_text(path, None)[0].splitlines())
                return path, {cells[0]: cells[1] for cells in rows if len(cells) > 1}
        return None

    def labelled(entry: Entry) -> Entry:
        folder, _, name = entry.file.rpartition("/")
        if entry.split != "val" or entry.label is not None or not (found := table_of(folder)):
            return entry
        path, label = found[0], found[1].get(composed(name))
        (used if label in classes else missed)[path] += 1
        return entry._replace(label=label) if label in classes else entry

    entries = list(map(labelled, entries))
    notes += [f"{printable(path)} gives the labels of {count} val images." for path, count in used.items()]
    notes += [
        f"Warning: {printable(path)} gives {count} val images no training class, so they have no labels. "
        "Each line needs a file's name, a tab and a class."
        for path, count in missed.items()
    ]
    return entries
