"""From a run and image files to a table of labels and probabilities, or of features."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from tqdm import tqdm

from flight.analysis.escaping import class_cell
from flight.core.batches import in_order, transferred
from flight.core.hardware import Hardware
from flight.core.logits import decisive
from flight.data import ImageSet
from flight.data.checks import listed, printable
from flight.data.decoding.forms import Form
from flight.data.decoding.ingest import ingest
from flight.data.sources.arrays import every_image
from flight.data.sources.own import note_forms
from flight.data.sources.scan import scan
from flight.errors import RunError, SetupError, check_count
from flight.errors.limits import check_path, check_threads
from flight.errors.types import typed
from flight.experiment.evaluation.loading import classifier
from flight.experiment.evaluation.stored import Place, StoredRun
from flight.files import partial_path, replace, writing

__all__ = ["predict"]


@typed
def predict(
    run: Place,
    images: Place,
    *,
    out: Place | None = None,
    client: int | str | None = None,
    batch_size: int = 64,
    accelerator: str = "auto",
    threads: int | None = None,
    skip_unreadable: bool = False,
    overwrite: bool = False,
    config_dirs: Sequence[Place] = (),
    backbone: nn.Module | None = None,
) -> pd.DataFrame:
    """Apply a finished run's model to new images, which are prepared as the run's own were.

    Args:
        run: The run folder.
        images: A folder, which is searched to any depth, a single image, or an .npz file as for `data=arrays`.
        out: A CSV file to write the table to as well, as `flight predict` does.
        client: A client's id or its site's name, for a run in which clients have models of their own.
        batch_size: The number of images that pass through the model at a time.
        accelerator: Where to compute: "cpu", "gpu", "cuda" or "mps". "auto" is CUDA if there is any, else the CPU.
        threads: The number of CPU threads. By default it is that of the run.
        skip_unreadable: Whether to leave broken images out with a warning, instead of refusing them.
        overwrite: Whether to replace `out` if it is already there.
        config_dirs: The folders that the run was given as `--config-dir`, if it was built from classes of your own.
        backbone: A module that is built like the run's backbone, to take its weights. It is needed only if the run
            was made in Python from a backbone class of your own.

    Returns:
        A table with a row for each image. A classifier gives the columns `path`, `label` and a probability
        `p_<class>` for each class. An encoder gives `path` and `feature_<number>`.
    """
    if out is not None:
        _check_free(Path(out).expanduser(), overwrite)
    stored = StoredRun(run, None, config_dirs, backbone)
    batches = list(
        predictions(stored, Path(images), client, batch_size, accelerator, threads, skip_unreadable)
    )
    if out is not None:
        write_table(batches, Path(out), overwrite)
    return pd.concat(batches, ignore_index=True)


def predictions(
    stored: StoredRun,
    images: Path,
    asked: int | str | None,
    batch_size: int,
    accelerator: str,
    threads: int | None,
    skip_unreadable: bool,
) -> Iterator[pd.DataFrame]:
    """The table, batch by batch."""
    check_count("--batch-size", batch_size)
    check_threads(threads := stored.record.config.get("threads", 1) if threads is None else threads)
    hardware = Hardware(accelerator, threads, deterministic=True)
    device, client = hardware.device(0), stored.client(asked)
    encoder = stored.encoder(client)
    network, names = classifier(stored, client) or (encoder.backbone, None)
    for doubt in encoder.doubts if names is None else ():
        warnings.warn(f"{stored.folder}: {doubt}", stacklevel=2)
    network.to(device)
    with (
        _decoded(images.expanduser(), stored.form(encoder.backbone.architecture), skip_unreadable) as (
            paths,
            data,
        ),
        hardware.applied(device),
        tqdm(total=len(paths), desc="Predicting", unit="image") as bar,
    ):
        for start, (batch, size) in zip(
            range(0, len(paths), batch_size), in_order(data, batch_size, device), strict=True
        ):
            with torch.no_grad():
                outputs = network(transferred(network, batch, device)[0]).cpu()
            yield _rows(paths[start : start + size], outputs, names)
            bar.update(size)


def _rows(paths: list[str], outputs: Tensor, names: list[Any] | None) -> pd.DataFrame:
    if not (outputs.isfinite().all() if names is None else decisive(outputs)):
        raise RunError("The model's outputs are not finite, so it predicts nothing. Its training diverged.")
    if names is None:
        table = pd.DataFrame(outputs.flatten(1).float().numpy()).add_prefix("feature_")
    elif outputs.shape[1:] != (len(names),):
        raise SetupError(
            f"The run names {len(names)} classes, but its model gives {outputs.shape[1]} logits."
        )
    else:
        table = pd.DataFrame(outputs.double().softmax(dim=1).numpy(), columns=[f"p_{name}" for name in names])
        table.insert(0, "label", [names[label] for label in outputs.argmax(dim=1).tolist()])
    table.insert(0, "path", pd.Series(paths, dtype=object))  # a name need not be valid Unicode
    return table


@contextmanager
def _decoded(place: Path, form: Form, skip_unreadable: bool) -> Iterator[tuple[list[str], ImageSet]]:
    """The files' paths and their pixels, of which no copy stays on the disk."""
    base, files = _listed(place)
    with TemporaryDirectory(prefix="flight-", ignore_cleanup_errors=True) as scratch:
        if place.suffix.lower() == ".npz" and place.is_file():
            files, pixels, facts = every_image(place, form, Path(scratch))
        else:
            pixels, facts = ingest(base, files, form, Path(scratch))
        if broken := {files[index]: reason for index, reason in facts.get("unreadable", ())}:
            fault = f"{len(broken)} of {len(files)} images cannot be read"
            named = listed((f"{file} ({reason})" for file, reason in broken.items()), 20)
            if len(broken) == len(files):
                raise SetupError(f"{fault}: {named}. Name an image, or a folder of images.")
            if not skip_unreadable:
                raise SetupError(f"{fault}: {named}. Mend or remove them, or add --skip-unreadable.")
            warnings.warn(f"{fault} and get no row: {named}.", stacklevel=2)
        report: list[str] = []
        try:
            note_forms(facts, form, pixels.tensor.shape[-1], report)
        except SetupError as error:
            raise SetupError(
                f"These images are unlike the run's. Convert them, or train anew. {error}"
            ) from error
        for line in report:
            if line.startswith("Warning: "):
                warnings.warn(line.removeprefix("Warning: "), stacklevel=2)
        try:
            yield [file for file in files if file not in broken], ImageSet(pixels)
        finally:
            # Windows and NFS cannot remove a file that is still mapped.
            pixels.tensor.set_()  # type: ignore[call-overload]


def _listed(place: Path) -> tuple[Path, list[str]]:
    check_path("IMAGES", place)
    if place.is_file():
        return place.parent, [place.name]
    if not place.is_dir():
        raise SetupError(f"{printable(place)} does not exist. Name a folder of images, or one image.")
    found = scan(place)
    unsupported = f"{found.unsupported.total()} files are of unsupported types ({listed(found.unsupported)})"
    if not found.images:
        remedy = f"{unsupported}: convert them to PNG or JPEG." if found.unsupported else "Check the path."
        raise SetupError(f"{printable(place)} holds no images. {remedy}")
    if found.unsupported:
        warnings.warn(f"{unsupported}, and get no row.", stacklevel=2)
    return place, found.images


def write_table(batches: Iterable[pd.DataFrame], out: Path, overwrite: bool) -> int:
    """Write a CSV file, whole or not at all, and return its number of rows."""
    _check_free(out := out.expanduser(), overwrite)
    partial, rows = partial_path(out), 0
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("w", encoding="utf-8", errors="backslashreplace", newline="")
    except OSError as error:
        raise SetupError(f"Cannot write {out}: {error.strerror}. Name another place.") from error
    try:
        with writing(out), file:
            for batch in batches:
                _as_text(batch).to_csv(file, header=not rows, index=False, lineterminator="\r\n")
                rows += len(batch)
        replace(partial, out)
    finally:
        partial.unlink(missing_ok=True)
    return rows


def _check_free(out: Path, overwrite: bool) -> None:
    check_path("--out", out)
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise SetupError(f"--out {out}: name a file that ends in .csv.")
    if out.exists() and not overwrite:
        raise SetupError(f"{out} is already there. Name another file, or add --overwrite.")


def _as_text(batch: pd.DataFrame) -> pd.DataFrame:
    """With an apostrophe before what a spreadsheet would compute. A file's name is never a number or a date."""
    paths = [f"'{path}" if path[0] in "=+-@'\"" or path[0].isspace() else path for path in batch["path"]]
    text = batch.assign(path=pd.Series(paths, dtype=object))
    if "label" in batch:
        text["label"] = [class_cell(name) if isinstance(name, str) else name for name in batch["label"]]
    return text
