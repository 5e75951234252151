"""A tree of folders as a listing of images."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

from flight.data.checks import composed, listed, printable
from flight.data.sources.annotations import annotated
from flight.data.sources.layouts import Folders, Layout, detect_layout, parse_layout, site_doubt, spelt
from flight.data.sources.listing import Entry, Listing, split_named, splits_within
from flight.data.sources.meanings import meanings_of, names_at, split_folders
from flight.data.sources.scan import scan
from flight.errors import SetupError


def read_folder(
    root: Path, layout: str = "auto", setting: str = "data.layout", literal: bool = False
) -> Listing:
    """List the images under `root`. Folders deeper than the layout belong to the folder above them.

    If `literal`, each folder means what its level says, whatever it is called.
    """
    found = scan(root)
    kinds = listed(f"{count} {suffix}" for suffix, count in sorted(found.unsupported.items()))
    if not found.images:
        remedy = f"Convert its {kinds} files to PNG or JPEG." if kinds else "Check the path."
        raise SetupError(f"{printable(root)} holds no image of a supported type. {remedy}")
    parents = [file.rpartition("/")[0] for file in found.images]
    folders = {parent: tuple(composed(parent).split("/")) if parent else () for parent in set(parents)}
    paths, example = set(folders.values()), f" One image is {printable(found.images[0])}."
    declared = None if layout == "auto" else parse_layout(layout, setting, set().union(*paths))
    try:
        levels = _detected(paths, setting, literal) if declared is None else declared
    except SetupError as error:
        raise SetupError(f"{error}{example}") from None
    meanings, notes = meanings_of(paths, levels, literal)

    entries, outside = [], []
    for file, parent in zip(found.images, parents, strict=True):
        if meaning := meanings.get(folders[parent]):
            entries.append(Entry(file, *meaning))
        else:
            outside.append(file)
    if not literal:
        entries = annotated(root, entries, notes)
    if not entries or ("class" in levels and all(entry.label is None for entry in entries)):
        raise SetupError(
            f"No image in {printable(root)} fits {setting}={spelt(levels)}; one is "
            f"{printable(found.images[0])}. Name its folder levels from the top, or set {setting}=auto."
        )

    sites = {entry.site for entry in entries if entry.site}
    for kind, names in (("classes", {entry.label for entry in entries if entry.label}), ("sites", sites)):
        _refuse_splits(names, kind, f"{setting}={spelt(levels)}")
    # A test split that is kept by class alone shows which level holds the classes.
    settled = (
        declared is not None
        or not sites
        or "class" not in levels
        or any(entry.label and not entry.site for entry in entries)
    )

    splits = Counter(entry.split for entry in entries)
    counts = ", ".join(f"{splits[split]} {split}" for split in ("train", "val", "test") if splits[split])
    report = [
        f"Data: {printable(root)}",
        f"Layout: {spelt(levels)} ({'detected' if declared is None else 'declared'}), {len(entries)} images"
        + (f": {counts}" if "split" in levels else ""),
        *notes,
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
    doubt = None if settled else site_doubt(levels, sites, setting)
    return Listing(root, entries, report, record, doubt and doubt + example)


def _refuse_splits(names: set[str], kind: str, layout: str) -> None:
    """Splits that pass for classes or sites would put the test images among the training images."""
    if len(names) > 1 and all(map(split_named, names)):
        raise SetupError(f"{layout} would make {kind} of {listed(sorted(names))}. Call them split.")


def _detected(folders: set[Folders], setting: str, literal: bool) -> Layout:
    """Folders that only resemble splits, such as seg_train, count as such where there is no other reading."""
    resembling = _with_split_names(folders, setting)
    offer = (
        f"Set {setting}={spelt(resembling)} if they are"
        if resembling
        else "Rename them train, val and test if they are"
    )
    try:
        levels = detect_layout(folders, setting, literal)
    except SetupError:
        if resembling and "class" in resembling and "site" not in resembling:
            return resembling
        raise
    for level, kind in (("class", "classes"), ("site", "sites")):
        names = names_at(folders, levels, level)
        hints = [splits_within(name) for name in names]
        if (
            len(names) > 1
            and all(hints)
            and len(set().union(*hints)) > 1
            and not all(map(split_named, names))
        ):
            raise SetupError(
                f"The layout of the folders is ambiguous: {listed(sorted(names))} look like splits. "
                f"{offer}, or set {setting}={spelt(levels)} if they are {kind}."
            )
    return levels


def _with_split_names(folders: set[Folders], setting: str) -> Layout | None:
    """The layout if the first folders that resemble splits, one for each, had those splits' names."""
    for depth in range(max(map(len, folders))):
        splits = split_folders({path[depth] for path in folders if len(path) > depth})
        if "train" in splits.values() and len(splits) == len(set(splits.values())) > 1:
            renamed = [
                tuple(splits.get(name, name) if at == depth else name for at, name in enumerate(path))
                for path in folders
            ]
            with suppress(SetupError):
                layout = detect_layout(renamed, setting)
                return layout if layout[depth : depth + 1] == ("split",) else None
    return None
