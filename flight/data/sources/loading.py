"""One entry point for every source of images."""

import os
from dataclasses import replace
from pathlib import Path

from flight.data.checks import as_path, check_fraction, check_unused, printable
from flight.data.decoding.cache import cache_folder
from flight.data.decoding.forms import Form
from flight.data.images import LAYOUT_DOUBT, ImageData
from flight.data.sources import builtin
from flight.data.sources.folder import read_folder
from flight.data.sources.listing import Listing
from flight.data.sources.manifest import read_manifest
from flight.data.sources.own import load_listing
from flight.data.sources.splits import split_source, with_labelled_set
from flight.errors import SetupError, check_choice, check_count, check_flag

_OWN = (
    "root",
    "test_fraction",
    "test_split",
    "labelled_root",
    "labelled_layout",
    "skip_unreadable",
    "fit",
    "background",
    "pixel_min",
    "pixel_max",
)
_SETTINGS = {
    "digits": (),
    **dict.fromkeys(builtin.TORCHVISION, ("root",)),
    "folder": (*_OWN, "layout"),
    "manifest": (*_OWN, "encoding", "path_column", "label_column", "client_column", "split_column"),
}


def load_images(
    name: str,
    *,
    seed: int = 0,
    root: str | os.PathLike[str] | None = None,
    limit: int | None = None,
    test_limit: int | None = None,
    size: int | None = None,
    channels: int | None = None,
    cache: str | os.PathLike[str] | None = None,
    download: bool = True,
    layout: str = "auto",
    test_fraction: float = 0.2,
    test_split: str = "auto",
    labelled_root: str | os.PathLike[str] | None = None,
    labelled_layout: str = "auto",
    skip_unreadable: bool = False,
    fit: str = "crop",
    background: str = "white",
    pixel_min: float | None = None,
    pixel_max: float | None = None,
    encoding: str | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    client_column: str | None = None,
    split_column: str | None = None,
) -> ImageData:
    """Load digits, mnist, fashion_mnist, cifar10, cifar100, a folder or a manifest.

    The keywords are the `data.*` settings, which conf/data/ and docs/data.md describe. `seed` chooses
    the images that `limit` keeps and, where the source has no test split, those held out.
    """
    check_choice("data", name, _SETTINGS)
    check_unused(load_images, locals(), "data", name, _SETTINGS)
    check_count("seed", seed, least=0)
    for setting, value in (("data.limit", limit), ("data.test_limit", test_limit)):
        if value is not None:
            check_count(setting, value)
    check_flag("data.download", download)
    check_flag("data.skip_unreadable", skip_unreadable)
    check_fraction("data.test_fraction", test_fraction)
    check_choice("data.test_split", test_split, ("auto", "test", "val"))
    if labelled_root is None and labelled_layout != "auto":
        raise SetupError("data.labelled_layout has no effect without data.labelled_root. Leave it out.")
    form = Form(size, channels, fit, background, pixel_min, pixel_max)
    folder = cache_folder(cache)
    place = None if root is None else as_path("data.root", root)

    if name == "digits":
        source = builtin.load_digits(form, folder)
    elif name in builtin.TORCHVISION:
        source = builtin.load_published(name, place, download, form, folder)
    else:
        if place is None:
            raise SetupError(f"data={name} needs data.root, the path of the {name}.")
        _check_kind(name, place)
        if name == "folder":
            listing = read_folder(place, layout)
        else:
            named = {
                "path": path_column,
                "label": label_column,
                "client": client_column,
                "split": split_column,
            }
            listing = read_manifest(place, encoding, named)
        own_split = test_split if labelled_root is None else "auto"
        if labelled_root is not None:
            _check_unlabelled(listing)
        source = load_listing(listing, form, folder, own_split, skip_unreadable)
    data = split_source(source, seed, test_fraction, limit, test_limit)
    if name == "folder" and listing.doubt:
        data.record[LAYOUT_DOUBT] = listing.doubt
        data.report.append("If the sites above are really classes, or the reverse, set data.layout.")
    if labelled_root is None:
        return data

    listing = _read_labelled(as_path("data.labelled_root", labelled_root), labelled_layout)
    if listing.doubt:
        raise SetupError(listing.doubt)
    form = replace(form, size=source.images.shape[1])
    labelled = load_listing(listing, form, folder, test_split, skip_unreadable)
    return with_labelled_set(data, source, labelled, seed, test_fraction, test_limit)


def _check_unlabelled(listing: Listing) -> None:
    if any(entry.label is not None for entry in listing.entries):
        raise SetupError(
            "data.labelled_root is for unlabelled training, and data.root has labels of its own. "
            "Leave it out, or drop those labels with data.layout=flat or data.label_column=none."
        )


def _read_labelled(root: Path, layout: str) -> Listing:
    if not os.path.exists(root):
        raise SetupError(f"data.labelled_root: {printable(root)} does not exist. Check the path.")
    if root.is_dir():
        return read_folder(root, layout, "data.labelled_layout")
    return read_manifest(root)


def _check_kind(name: str, root: Path) -> None:
    if not os.path.exists(root):
        raise SetupError(f"data.root: {printable(root)} does not exist. Check the path.")
    if root.is_dir() != (name == "folder"):
        remedy = "a folder. Name the CSV or TSV file, or use data=folder"
        if name == "folder":
            remedy = "a file. Name a folder, unpack an archive first, or use data=manifest for a table"
        raise SetupError(f"data.root: {printable(root)} is {remedy}.")
