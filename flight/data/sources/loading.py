"""One entry point for every source of images."""

import os
from dataclasses import replace
from pathlib import Path

from flight.data.checks import as_path, check_fraction, check_unused, printable
from flight.data.decoding.cache import cache_folder
from flight.data.decoding.forms import Form
from flight.data.images import LAYOUT_DOUBT, ImageData
from flight.data.sources import builtin
from flight.data.sources.arrays import load_arrays
from flight.data.sources.columns import USUAL
from flight.data.sources.folder import read_folder
from flight.data.sources.listing import Listing
from flight.data.sources.locating import Search
from flight.data.sources.manifest import read_manifest
from flight.data.sources.own import load_listing
from flight.data.sources.splits import split_source, with_labelled_set
from flight.errors import SetupError, check_choice, check_count, check_flag

_OWN = ("root", "test_fraction", "test_split", "fit", "background", "pixel_min", "pixel_max")
_FILES = (*_OWN, "labelled_root", "labelled_layout", "skip_unreadable", "literal")
_SETTINGS = {
    "digits": (),
    **dict.fromkeys(builtin.TORCHVISION, ("root",)),
    "folder": (*_FILES, "layout"),
    "manifest": (*_FILES, "images", "extension", "encoding", *(f"{role}_column" for role in USUAL)),
    "arrays": _OWN,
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
    group_column: str | None = None,
    images: str | os.PathLike[str] | None = None,
    extension: str | None = None,
    literal: bool | None = None,
) -> ImageData:
    """Load a published set of images, or your own, with a training and a test split.

    The keywords are the `data.*` settings of the command line. One that the source does not read is refused.

    Args:
        name: The source: "digits", "mnist", "fashion_mnist", "cifar10" or "cifar100", or for your own images a
            "folder", a "manifest" (a table that lists image files) or "arrays".
        seed: The seed that chooses the images which `limit` keeps, and those held out if there is no test split.
        root: The folder, the manifest's CSV or TSV file, or the .npz file. For a published set it is where the files
            lie, by default in the cache.
        limit: The number of training images to keep, in the same shares of the classes. By default all are kept.
        test_limit: The number of test images to keep. They are the same for every seed.
        size: The side in pixels of the square that each image becomes. By default a published set keeps its size.
            Your own images keep theirs if all are one square of up to 128 pixels, and otherwise get 64.
        channels: The number of channels, 1 or 3. By default image files get 3, and other sources keep their own.
        cache: The folder for decoded images and downloads. By default it is `$FLIGHT_CACHE`, or else ~/.cache/flight.
        download: Whether to fetch a published set whose files are missing.
        layout: What the levels of a folder mean, from the top, as in "class", "split/class" or "site/class". "flat"
            has no labels, and "auto" detects the layout.
        test_fraction: The share of each class that is held out for testing if there is no labelled test split.
        test_split: Which split is scored: "test" or "val". "auto" takes test if it has labels and otherwise val, and
            "none" uses neither.
        labelled_root: A labelled folder or manifest for the kNN score, if the images in `root` have no labels.
        labelled_layout: The `layout` of that folder.
        skip_unreadable: Whether to leave out and record missing or broken images, instead of refusing them.
        fit: How an image becomes square: "crop" keeps its centre, and the others are "pad" and "stretch".
        background: The colour under transparent pixels and in padding.
        pixel_min: The value that means black in images that are not 8-bit. By default it is 0.
        pixel_max: The value that means white in them. By default it is 65535 for integers and 1 for floats.
        encoding: The manifest's text encoding, such as "cp1252". By default it is detected.
        path_column: The header of the manifest's column of image paths. By default usual names, such as `path` and
            `file`, are looked for.
        label_column: The header of its column of labels, if that is not a usual one. "none" reads no labels.
        client_column: The header of its column of sites, if that is not a usual one. "none" reads no sites.
        split_column: The header of its column of splits, if that is not a usual one. "none" reads no splits.
        group_column: The header of a column such as `patient`. The images of one group then stay on the same side of
            every split that flight draws.
        images: The folder that holds a manifest's images, if they are not in or below the manifest's own.
        extension: The images' file extension, such as "jpg", if an id in the manifest fits several files or the
            manifest gives another extension.
        literal: Whether to take folders and labels just as they stand. A folder called `images` or `masks` is then a
            class like any other, and a manifest's labels come from its label column alone, with each cell as one
            class.
    """
    check_choice("data", name, _SETTINGS)
    check_unused(load_images, locals(), "data", name, _SETTINGS)
    check_count("seed", seed, least=0)
    for setting, value in (("data.limit", limit), ("data.test_limit", test_limit)):
        if value is not None:
            check_count(setting, value)
    check_flag("data.download", download)
    check_flag("data.skip_unreadable", skip_unreadable)
    check_flag("data.literal", literal := False if literal is None else literal)
    check_fraction("data.test_fraction", test_fraction)
    check_choice("data.test_split", test_split, ("auto", "test", "val", "none"))
    if labelled_root is None and labelled_layout != "auto":
        raise SetupError("data.labelled_layout has no effect without data.labelled_root. Leave it out.")
    form = Form(size, channels, fit, background, pixel_min, pixel_max)
    folder = cache_folder(cache)
    place = None if root is None else as_path("data.root", root)

    if name == "digits":
        source = builtin.load_digits(form, folder)
    elif name in builtin.TORCHVISION:
        source = builtin.load_published(name, place, download, form, folder)
    elif name == "arrays":
        source = load_arrays(_checked_root(name, place), form, folder, test_split)
    else:
        place = _checked_root(name, place)
        if name == "folder":
            listing = read_folder(place, layout, literal=literal)
        else:
            named = {
                "path": path_column,
                "label": label_column,
                "client": client_column,
                "split": split_column,
                "group": group_column,
            }
            listing = read_manifest(place, encoding, named, Search(images, extension), literal)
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

    listing = _read_labelled(
        as_path("data.labelled_root", labelled_root), labelled_layout, group_column, literal
    )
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


def _read_labelled(root: Path, layout: str, group_column: str | None, literal: bool) -> Listing:
    if not os.path.exists(root):
        raise SetupError(f"data.labelled_root: {printable(root)} does not exist. Check the path.")
    if root.is_dir():
        return read_folder(root, layout, "data.labelled_layout", literal)
    return read_manifest(root, None, {"group": group_column}, Search(), literal)


def _checked_root(name: str, root: Path | None) -> Path:
    kind = {"folder": "folder", "manifest": "CSV or TSV file", "arrays": ".npz file"}[name]
    if root is None:
        raise SetupError(f"data={name} needs data.root, the path of the {kind}.")
    if not os.path.exists(root):
        raise SetupError(f"data.root: {printable(root)} does not exist. Check the path.")
    if name != "arrays" and root.suffix.lower() == ".npz" and root.is_file():
        raise SetupError(f"data.root: {printable(root)} is a file of arrays. Use data=arrays.")
    if root.is_dir() != (name == "folder"):
        remedy = f"a folder. Name the {kind}, or use data=folder"
        if name == "folder":
            remedy = "a file. Name a folder, unpack an archive first, or use data=manifest for a table"
        raise SetupError(f"data.root: {printable(root)} is {remedy}.")
    return root
