"""A tree of folders as a listing of images."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from flight.data.checks import composed, listed, printable
from flight.data.sources.layouts import Folders, Layout, detect_layout, parse_layout, site_doubt, spelt
from flight.data.sources.listing import Entry, Listing, split_named, splits_within
from flight.data.sources.scan import scan
from flight.errors import SetupError

# The label, site and split of the images in one folder.
Meaning = tuple[str | None, str | None, str]


def read_folder(root: Path, layout: str = "auto", setting: str = "data.layout") -> Listing:
    """List the images under `root`. Folders deeper than the layout belong to the folder above them."""
    declared = None if layout == "auto" else parse_layout(layout, setting)
    found = scan(root)
    kinds = listed(f"{count} {suffix}" for suffix, count in sorted(found.unsupported.items()))
    if not found.images:
        remedy = f"Convert its {kinds} files to PNG or JPEG." if kinds else "Check the path."
        raise SetupError(f"{printable(root)} holds no image of a supported type. {remedy}")
    parents = [file.rpartition("/")[0] for file in found.images]
    folders = {parent: tuple(composed(parent).split("/")) if parent else () for parent in set(parents)}
    levels = detect_layout(folders.values(), setting) if declared is None else declared
    meanings = _meanings(folders.values(), levels)

    entries, outside = [], []
    for file, parent in zip(found.images, parents, strict=True):
        if meaning := meanings[folders[parent]]:
            entries.append(Entry(file, *meaning))
        else:
            outside.append(file)
    if not entries or ("class" in levels and all(entry.label is None for entry in entries)):
        raise SetupError(
            f"No image in {printable(root)} fits {setting}={spelt(levels)}; one is "
            f"{printable(found.images[0])}. Name its folder levels from the top, or set {setting}=auto."
        )

    sites = {entry.site for entry in entries if entry.site}
    for kind, names in (("classes", {entry.label for entry in entries if entry.label}), ("sites", sites)):
        _refuse_splits(names, kind, f"{setting}={spelt(levels)}", detected=declared is None)
    # A test split that is kept by class alone shows which level holds the classes.
    settled = declared is not None or not sites or any(entry.label and not entry.site for entry in entries)

    splits = Counter(entry.split for entry in entries)
    counts = ", ".join(f"{splits[split]} {split}" for split in ("train", "val", "test") if splits[split])
    report = [
        f"Data: {printable(root)}",
        f"Layout: {spelt(levels)} ({'detected' if declared is None else 'declared'}), {len(entries)} images"
        + (f": {counts}" if "split" in levels else ""),
    ]
    if outside:
        report.append(
            f"Warning: {len(outside)} images do not fit the layout and are left out: {listed(outside, 3)}"
        )
    if kinds:
        report.append(
            f"Warning: images of unsupported types are left out: {kinds}. Convert them to PNG or JPEG."
        )
    if found.ignored:
        report.append(f"Ignored: {found.ignored} hidden, system or other files and folders")
    record = {
        "layout": spelt(levels),
        "outside_layout": outside,
        "unsupported": dict(found.unsupported),
        "ignored": found.ignored,
    }
    return Listing(root, entries, report, record, None if settled else site_doubt(levels, sites, setting))


def _refuse_splits(names: set[str], kind: str, layout: str, detected: bool) -> None:
    """Splits that pass for classes or sites would put the test images among the training images."""
    if len(names) > 1 and all(map(split_named, names)):
        raise SetupError(f"{layout} would make {kind} of {listed(sorted(names))}. Call them split.")
    hints = [splits_within(name) for name in names]
    if detected and len(names) > 1 and all(hints) and len(set().union(*hints)) > 1:
        raise SetupError(
            f"The layout of the folders is ambiguous: {listed(sorted(names))} look like splits. "
            f"Rename them train, val and test if they are, or set {layout} if they are {kind}."
        )


def _meanings(folders: Collection[Folders], layout: Layout) -> dict[Folders, Meaning | None]:
    meanings = {path: _meaning(path, layout) for path in folders}
    if "split" in layout and layout[layout.index("split") :] == ("split", "site", "class"):
        # The training images may be kept by site, and the test images by class alone.
        trained = [meaning for meaning in meanings.values() if meaning and meaning[2] == "train"]
        classes = {label for label, _, _ in trained} - {site for _, site, _ in trained} - {None}
        known = [meaning for meaning in meanings.values() if meaning and meaning[2] != "train"]
        pooled = {split for _, site, split in known if site in classes}
        for path, meaning in meanings.items():
            if meaning and meaning[2] in pooled:
                meanings[path] = (meaning[1], None, meaning[2])
    return meanings


def _meaning(path: Folders, layout: Layout) -> Meaning | None:
    """None for images that lack a split, or for training images that lack a site."""
    names = dict(zip(layout, path, strict=False))
    split = split_named(names.get("split", "")) if "split" in layout else "train"
    if split is None or (split == "train" and "site" in layout and "site" not in names):
        return None
    return names.get("class"), names.get("site"), split
