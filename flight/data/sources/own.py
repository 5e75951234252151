"""A user's own images: from a listing of files to a decoded source."""

import hashlib
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from flight.data.checks import listed, printable
from flight.data.decoding.cache import exclusively
from flight.data.decoding.decode import Span
from flight.data.decoding.forms import Form
from flight.data.decoding.ingest import MISSING, NO_FILE, ingest
from flight.data.images import UNLABELLED, ImageSet
from flight.data.sources.listing import Entry, Listing, file_order
from flight.data.sources.source import Source
from flight.errors import SetupError
from flight.files import write_atomic

MOST_LISTED = 200


def load_listing(listing: Listing, form: Form, cache: Path, test_split: str, skip_unreadable: bool) -> Source:
    """Decode the training images, then those of the split that is tested on, each in order of path."""
    report, record = list(listing.report), dict(listing.record)
    labelled = {entry.split for entry in listing.entries if entry.label is not None}
    used = splits_used(
        Counter(entry.split for entry in listing.entries), labelled, test_split, report, record
    )
    entries = [entry for entry in listing.entries if entry.split in used]
    entries.sort(key=lambda entry: (entry.split != "train", file_order(entry.file)))
    pixels, facts = ingest(listing.base, [entry.file for entry in entries], form, cache)

    unreadable = [(entries[index], reason) for index, reason in facts["unreadable"]]
    if unreadable and (not skip_unreadable or len(unreadable) == len(entries)):
        raise _refusal(unreadable, len(entries), listing, cache)
    record["skipped"] = [{"file": entry.file, "reason": reason} for entry, reason in unreadable]
    if skipped := {entry.file for entry, _ in unreadable}:
        report.append(f"Warning: {len(skipped)} unreadable files are skipped: {listed(sorted(skipped))}")
        entries = [entry for entry in entries if entry.file not in skipped]
    note_forms(facts, form, pixels.tensor.shape[-1], report)

    classes = sorted({entry.label for entry in entries if entry.label is not None})
    sites = [entry.site for entry in entries]
    groups = [entry.group for entry in entries]
    for kind, values in (
        ("classes", [entry.label for entry in entries]),
        ("sites", sites),
        ("groups", groups),
    ):
        names = sorted(set(filter(None, values)))
        spellings = Counter(map(_loosely, names))
        if alike := [name for name in names if spellings[_loosely(name)] > 1]:
            report.append(f"Warning: these look alike, but are separate {kind}: {listed(alike)}")
    if "group" in record.get("columns", ()):
        report.append(_groups_line(groups))
    if len(classes) == 1:
        report.append("Warning: there is one class only, so every accuracy is 100%.")
    codes: dict[str | None, int] = {None: UNLABELLED, **{name: code for code, name in enumerate(classes)}}
    return Source(
        images=ImageSet(pixels, [codes[entry.label] for entry in entries]),
        tested=np.array([entry.split != "train" for entry in entries]),
        classes=classes,
        sites=sites if any(entry.site for entry in entries if entry.split == "train") else None,
        groups=groups if any(groups) else None,
        files=[entry.file for entry in entries],
        hashes=np.array(facts["hashes"]),
        report=report,
        record=record,
    )


def _loosely(name: str) -> str:
    """One spelling for Cat and cat, or for 007, 7 and 7.0."""
    name = unicodedata.normalize("NFKC", name).strip().casefold()
    return str(float(name)) if re.fullmatch(r"-?[0-9]{1,15}(\.[0-9]+)?(e[-+][0-9]+)?", name) else name


def _groups_line(groups: list[str | None]) -> str:
    if not any(groups):
        raise SetupError("The column that data.group_column names is blank. Fill it in, or name another.")
    blank = (
        f", and {count} images that are in none and count as one each"
        if (count := groups.count(None))
        else ""
    )
    sizes = Counter(filter(None, groups))
    ((largest, size),) = sizes.most_common(1)
    return f"Groups: {len(sizes)}, of which {printable(largest)} is the largest ({size}){blank}"


def splits_used(
    sizes: Counter[str], labelled: set[str], test_split: str, report: list[str], record: dict[str, Any]
) -> list[str]:
    """The training split, and the one that is tested on if there is one. `labelled` are those with a label."""
    if not sizes["train"]:
        raise SetupError(
            f"There is no training split, only {listed(sorted(sizes))}. "
            "Add one, or point data.root at the images to train on."
        )
    tested: str | None = next((split for split in ("test", "val") if split in labelled), None)
    if test_split == "none":
        tested = None
    elif test_split != "auto":
        if test_split not in labelled:
            raise SetupError(
                f"data.test_split={test_split}, but no labelled image is in that split. Use auto."
            )
        tested = test_split
    record["test_split"] = tested
    if tested == "val":
        report.append("Scores are measured on the val split.")
    for split in sorted(sizes.keys() - {"train", tested}):
        reason = (
            f"data.test_split={split} would score on them" if split in labelled else "they have no labels"
        )
        report.append(f"The {sizes[split]} images of the {split} split are not used: {reason}.")
    return ["train", tested] if tested else ["train"]


def _refusal(unreadable: list[tuple[Entry, str]], total: int, listing: Listing, cache: Path) -> SetupError:
    lines = [
        printable(f"  {f'row {entry.row}: ' if entry.row else ''}{entry.file}: {reason}")
        for entry, reason in sorted(unreadable, key=lambda pair: pair[0].row or 0)
    ]
    if len(lines) > MOST_LISTED:
        text = "\n".join(lines) + "\n"
        path = cache / "unreadable" / f"{hashlib.sha256(text.encode()).hexdigest()[:12]}.txt"
        with exclusively(path.parent):
            write_atomic(path, text)
        lines = [*lines[:20], f"  and {len(lines) - 20} more, all listed in {path}"]
    remedy = "Mend or remove them, or set data.skip_unreadable=true to go on without them."
    if len(unreadable) == total:
        remedy = "That is every file, so check data.root and the paths."
    missing = [entry for entry, reason in unreadable if reason in (MISSING, NO_FILE)]
    if missing and listing.advice:
        remedy = f"{listing.advice(missing[0].file)}\n{remedy}"
    opening = f"{len(unreadable)} of {total} images cannot be read from {printable(listing.base)}:"
    return SetupError("\n".join([opening, *lines, remedy]))


def note_forms(facts: dict[str, Any], form: Form, size: int, report: list[str]) -> None:
    if facts["resized"]:
        report.append(
            f"{facts['resized']} images were brought to {size} px (data.size, data.fit={form.fit})."
        )
    if facts["multi_frame"]:
        report.append(
            f"Warning: {facts['multi_frame']} files have several frames or pages; the first is used."
        )
    for least, most, black, white in map(Span._make, facts["spans"]):
        fact = (
            f"Images of more than 8 bits hold values from {least:g} to {most:g}, "
            f"and {black:g} is taken for black and {white:g} for white"
        )
        slack = (white - black) / 100  # resampling and rounding overshoot a little
        if least < black - slack or most > white + slack:
            if form.pixel_max is None:
                raise SetupError(f"{fact}. Set data.pixel_min and data.pixel_max to the range that matters.")
            report.append(f"Warning: {fact}. Values outside are clipped.")
        elif most - black < (white - black) / 256 and most > black and form.pixel_max is None:
            raise SetupError(f"{fact}, so all would be black. Set data.pixel_max to the value that is white.")
        elif most - black < (white - black) / 3:
            report.append(f"Warning: {fact}, so they are dark. Set data.pixel_max; 12 bits end at 4095.")
        else:
            report.append(f"{fact}.")
