"""The label, site and split of the images in each folder of a tree whose layout is known."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from flight.data.checks import listed, printable
from flight.data.sources.layouts import LEVELS, Folders, Layout
from flight.data.sources.listing import split_named, splits_within
from flight.errors import nearest

_HEAP = re.compile(r"images?|imgs?|unknown|unlabell?ed|all|data", re.I)


class Meaning(NamedTuple):
    label: str | None
    site: str | None
    split: str


def meanings_of(
    folders: Collection[Folders], layout: Layout, literal: bool = False
) -> tuple[dict[Folders, Meaning], list[str]]:
    """The meaning of each folder that fits the layout, and notes on any that is not read level by level."""
    splits = split_folders(names_at(folders, layout, "split"))
    notes = [
        f"{printable(name)} is read as the {split} split."
        for name, split in splits.items()
        if not split_named(name)
    ]
    meanings = {path: meaning for path in sorted(folders) if (meaning := _meaning(path, layout, splits))}
    trained = [meaning for meaning in meanings.values() if meaning.split == "train"]
    classes = {meaning.label for meaning in trained if meaning.label}
    if "split" in layout and layout[layout.index("split") :] == ("split", "site", "class"):
        # The training images may be kept by site, and the test images by class alone.
        only = classes - {meaning.site for meaning in trained}
        pooled = {split for _, site, split in meanings.values() if split != "train" and site in only}
        for path, (_, site, split) in meanings.items():
            if split in pooled:
                meanings[path] = Meaning(site, None, split)
    if "split" in layout and "class" in layout[layout.index("split") :] and classes and not literal:
        notes += _align(meanings, classes, layout.index("split") + 1)
    return meanings, notes


def names_at(folders: Collection[Folders], layout: Layout, level: str) -> set[str]:
    return {name for path in folders for name, its in zip(path, layout, strict=False) if its == level}


def split_folders(names: Collection[str]) -> dict[str, str]:
    """The split of each name that has one. If none is the training split's, those like seg_train count too."""
    exact = {name: split for name in sorted(names) if (split := split_named(name))}
    if "train" in exact.values():
        return exact
    return {name: splits.pop() for name in sorted(names) if len(splits := splits_within(name)) == 1} | exact


def _meaning(path: Folders, layout: Layout, splits: dict[str, str]) -> Meaning | None:
    """None for images that lack a split or a folder that the layout names, or for training images that lack a site."""
    names = dict(zip(layout, path, strict=False))
    split = splits.get(names.get("split", "")) if "split" in layout else "train"
    if split is None or (split == "train" and "site" in layout and "site" not in names):
        return None
    if any(level not in LEVELS and path[at : at + 1] != (level,) for at, level in enumerate(layout)):
        return None
    return Meaning(names.get("class"), names.get("site"), split)


def _align(meanings: dict[Folders, Meaning], classes: set[str], start: int) -> list[str]:
    """Read again each test or val folder in which the layout finds no training class.

    Its classes may lie at another depth. Or it may be one heap of images, such as test/images, which is no class.
    """
    parts: dict[tuple[str, str | None], list[Folders]] = defaultdict(list)
    for path, (_, site, split) in meanings.items():
        parts[split, site].append(path)
    sorted_splits = {split for label, _, split in meanings.values() if label in classes}
    named = {part: {meanings[path].label for path in paths} for part, paths in parts.items()}
    known = classes.union(*(filter(None, labels) for labels in named.values() if len(labels) > 1))
    notes = []
    for (split, site), paths in parts.items():
        labels = named[split, site]
        if split == "train" or labels & classes:
            continue
        depths = [
            at
            for path in paths
            for at, name in enumerate(path)
            if at >= start and name in classes and name != site
        ]
        if depths:
            found = {path: path[min(depths)] if len(path) > min(depths) else None for path in paths}
            notes.append(
                f"The classes of the {split} split lie at another depth, as in {listed(['/'.join(paths[0])])}."
            )
        elif len(labels) == 1 and (name := labels.pop()) and _is_heap(name, known, split in sorted_splits):
            found = dict.fromkeys(paths)
            notes.append(
                f"{printable('/'.join(paths[0]))} is not a training class, so it gives its images no label."
            )
        else:
            continue
        meanings |= {path: meanings[path]._replace(label=label) for path, label in found.items()}
    return notes


def _is_heap(name: str, classes: set[str], split_has_classes: bool) -> bool:
    """A lone folder that is no training class might also be a misspelt one, or one site's new class."""
    if name not in classes and (_HEAP.fullmatch(name) or split_named(name)):
        return True
    return not split_has_classes and not nearest(name.casefold(), map(str.casefold, classes))
