"""Finding the files that a table means by its ids or paths."""

import filecmp
import glob
import os
import posixpath
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from flight.data.checks import as_path, composed, listed, printable
from flight.data.sources.listing import splits_within
from flight.data.sources.scan import SUPPORTED, UNSUPPORTED, scan
from flight.errors import SetupError


class Located(NamedTuple):
    """`files` start from `base`. `note` says how they were found, unless they lie where the table says."""

    base: Path
    files: list[str]
    note: str | None = None


@dataclass(frozen=True)
class Search:
    """The settings `data.images` and `data.extension`."""

    images: str | os.PathLike[str] | None = None
    extension: str | None = None

    def __post_init__(self) -> None:
        if self.extension is not None and self._suffix not in SUPPORTED:
            raise SetupError(f"data.extension={printable(self.extension)}: use one such as jpg or png.")

    @property
    def _suffix(self) -> str:
        return "." + str(self.extension).lower().removeprefix(".")

    def locate(self, table: Path, written: Sequence[str], splits: Sequence[str | None]) -> Located:
        """Each row's file. One that is not found stays as written, and a row that fits several is refused."""
        base = self._folder(table)
        files = as_written(written, base)
        there = (os.path.isfile(os.path.join(base, file)) for file in files)
        if self.extension is None and (any(there) if self.images is None else all(there)):
            return Located(
                base, files, None if self.images is None else f"The images are in {printable(base)}."
            )
        try:
            images = scan(base).images
        except SetupError as error:
            raise SetupError(f"{error} Or set data.images to the folder of the table's images.") from None
        names = [composed(file) for file in files]
        if self.extension is not None:
            images = [image for image in images if image.lower().endswith(self._suffix)]
            names = list(map(_bare, names))
        matches = _narrowed(_matches(names, images, exact_first=self.images is not None), names, splits)
        for name, found in zip(written, matches, strict=True):
            for other in found[1:]:
                if not _same(base / found[0], base / other):
                    raise _ambiguous(table, name, base, found[0], other)
        examples = (f"{name} is {found[0]}" for name, found in zip(written, matches, strict=True) if found)
        if (example := next(examples, None)) is None:
            return Located(base, files)
        files = [found[0] if found else file for file, found in zip(files, matches, strict=True)]
        return Located(base, files, printable(f"The images were looked up in {base}: {example}, and so on."))

    def advice(self, table: Path, missing: str) -> str:
        """A sentence on where the file that a row names may be, from the files in and beside the table's folder."""
        base, stem = self._folder(table), _bare(posixpath.basename(missing))
        images, unsupported = [], []
        with suppress(SetupError):
            found = scan(base)
            images, unsupported = [base / image for image in found.images], sorted(found.unsupported)
        name = f"{glob.escape(stem)}.*"
        around = (
            path
            for pattern in (name, f"*/{name}", f"*/*/{name}")
            for path in glob.iglob(pattern, root_dir=table.parent.parent)
        )
        for path in (*images, *(table.parent.parent / path for path in sorted(around))):
            if path.stem == stem and path.suffix.lower() in SUPPORTED:
                return _found_elsewhere(table, missing, path)
        seen = f"One image that is there is {images[0]}. " if images else ""
        if unsupported and not images:
            seen = f"The {listed(unsupported)} files there must first be converted to PNG or JPEG. "
        return printable(f"{seen}data.images names the images' folder, and data.path_column their column.")

    def _folder(self, table: Path) -> Path:
        if self.images is None:
            return table.parent
        here = as_path("data.images", self.images)
        for folder in (as_path("data.images", table.parent / self.images), here):
            if os.path.isdir(folder):
                return folder
        beside = sorted(path.name for path in table.parent.iterdir() if os.path.isdir(path))
        raise SetupError(
            f"data.images: {printable(self.images)} is not a folder. Name the one that holds the images."
            + (f" Beside the table are {listed(beside)}." if beside else "")
        )


def as_written(paths: Iterable[str], base: Path) -> list[str]:
    """The paths from `base`, with their accents in the form that the disk has."""
    start = base.as_posix().rstrip("/") + "/"

    def on_disk(file: str) -> str:
        forms = (file, composed(file), unicodedata.normalize("NFD", file))
        return next((form for form in forms if os.path.exists(start + form)), composed(file))

    files = (posixpath.normpath(path.replace("\\", "/")).removeprefix(start) for path in paths)
    return [file if file.isascii() else on_disk(file) for file in files]


def _matches(names: list[str], images: list[str], exact_first: bool) -> list[list[str]]:
    """For each name, the images whose path ends in it; or else, with some of its first folders left out, is it."""

    @cache
    def ending(depth: int) -> dict[str, list[str]]:
        """The images by their last `depth` parts, with and without the extension. 0 takes all parts."""
        index = defaultdict(list)
        for image in images:
            end = "/".join(composed(image).split("/")[-depth:])
            index[end].append(image)
            index[_bare(end)].append(image)
        return dict(index)

    matches = [
        (exact_first and ending(0).get(name)) or ending(name.count("/") + 1).get(name, []) for name in names
    ]
    for dropped in range(1, max(name.count("/") for name in names) + 1):
        if not any(matches):
            matches = [ending(0).get("/".join(name.split("/")[dropped:]), []) for name in names]
    return matches


def _narrowed(matches: list[list[str]], names: list[str], splits: Sequence[str | None]) -> list[list[str]]:
    """Where ids recur, a row's split chooses the folder, or else a training folder that alone has them all."""
    if all(len(found) < 2 for found in matches):
        return matches
    if not any(splits):
        homes = [
            {image.rsplit("/", name.count("/") + 1)[0] for image in found}
            for name, found in zip(names, matches, strict=True)
        ]
        whole = set.intersection(*homes)
        if len(whole) != 1 or splits_within(*whole) != {"train"}:
            return matches
        splits = ["train"] * len(matches)
    return [
        [image for image in found if split in splits_within(posixpath.dirname(image))] or found
        for found, split in zip(matches, splits, strict=True)
    ]


def _bare(name: str) -> str:
    stem, suffix = posixpath.splitext(name)
    return stem if suffix.lower() in SUPPORTED or suffix.lower() in UNSUPPORTED else name


def _same(one: Path, other: Path) -> bool:
    """Archives often hold a folder twice."""
    with suppress(OSError):
        return filecmp.cmp(one, other, shallow=False)
    return False


def _ambiguous(table: Path, name: str, base: Path, *found: str) -> SetupError:
    files = sorted(found, key=lambda file: bool(splits_within(file) - {"train"}))
    if len({posixpath.dirname(file) for file in files}) == 1:
        offers = [f"data.extension={Path(file).suffix[1:]}" for file in files]
    else:
        depth = len(Path(posixpath.commonpath(files)).parts) + 1
        offers = [_images_setting(table, base.joinpath(*Path(file).parent.parts[:depth])) for file in files]
    return SetupError(printable(f"{table}: {name} could be {' or '.join(files)}. Set {' or '.join(offers)}."))


def _found_elsewhere(table: Path, missing: str, path: Path) -> str:
    folder = path.parent
    for part in reversed(missing.split("/")[:-1]):
        if folder.name != part:
            break
        folder = folder.parent
    settings = _images_setting(table, folder)
    if _bare(missing) != missing and not missing.endswith(path.suffix):
        settings += f" data.extension={path.suffix[1:]}"
    return printable(
        f"{os.path.relpath(path, table.parent)} was found. If {missing} means that file, set {settings}."
    )


def _images_setting(table: Path, folder: Path) -> str:
    below = table.parent in folder.parents
    return f"data.images={shlex.quote(str(folder.relative_to(table.parent) if below else folder))}"
