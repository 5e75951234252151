"""Finding the image files under a folder."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from flight.data.checks import printable
from flight.errors import SetupError

MAX_DEPTH = 32
SUPPORTED = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".bmp", ".dib", ".gif", ".tif", ".tiff", ".webp"}
    | {".avif", ".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm", ".tga", ".pcx", ".qoi"}
)
UNSUPPORTED = frozenset(
    {".heic", ".heif", ".hif", ".jxl", ".svg", ".eps", ".psd", ".exr", ".hdr", ".dcm", ".nii", ".svs"}
    | {".raw", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2", ".fits"}
)
_SYSTEM = frozenset(
    {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}
)


@dataclass
class Scan:
    """`images` are paths from the root. An ignored folder counts once, whatever it holds."""

    images: list[str] = field(default_factory=list)
    unsupported: Counter[str] = field(default_factory=Counter)
    ignored: int = 0


def scan(root: Path) -> Scan:
    """Walk `root`, following links, but never into a folder for the second time."""
    found = Scan()
    seen: dict[str, str] = {}

    def walk(folder: str, real: str, prefix: str, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise SetupError(
                f"{printable(folder)} is more than {MAX_DEPTH} folders below data.root, which is the limit. "
                "Move the images up, or point data.root further down."
            )
        if seen.setdefault(real, folder) != folder:
            raise SetupError(
                f"{printable(seen[real])} and {printable(folder)} are one folder, so its images would "
                "count twice. Remove the link."
            )
        with os.scandir(folder) as entries:
            listed = sorted(entries, key=lambda entry: entry.name)
        for entry in listed:
            suffix = os.path.splitext(entry.name)[1].lower()
            if entry.name.startswith(".") or entry.name.lower() in _SYSTEM:
                found.ignored += 1
            elif entry.is_dir():
                walk(entry.path, _real_folder(entry, real), f"{prefix}{entry.name}/", depth + 1)
            elif suffix in SUPPORTED:
                found.images.append(prefix + entry.name)
            elif suffix in UNSUPPORTED:
                found.unsupported[suffix] += 1
            elif entry.is_symlink() and not os.path.exists(entry.path):
                # It may have been a whole class or site, on a disk that is not mounted.
                raise SetupError(f"The link {printable(entry.path)} leads nowhere. Mend or remove it.")
            else:
                found.ignored += 1

    try:
        walk(str(root), os.path.realpath(root), "", 0)
    except OSError as error:
        raise SetupError(
            f"Cannot read {printable(error.filename)} ({error.strerror}). Mend it, or move it away."
        ) from error
    return found


def _real_folder(entry: os.DirEntry[str], parent: str) -> str:
    if not entry.is_symlink():
        return os.path.join(parent, entry.name)
    real = os.path.realpath(entry.path)
    above = (parent, *map(os.path.realpath, Path(entry.path).parents))
    if any(Path(folder).is_relative_to(real) for folder in above):
        raise SetupError(
            f"The link {printable(entry.path)} leads back to {printable(real)}, in a loop. Remove it."
        )
    return real
