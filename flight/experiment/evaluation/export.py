"""From a run folder to the files of its exported backbone and classifier."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from flight import __version__
from flight.core.contracts import traits
from flight.errors import SetupError
from flight.errors.types import typed
from flight.evaluation.export import backbone_files, classifier_files, write_files
from flight.experiment.evaluation.loading import classifier, model_class
from flight.experiment.evaluation.stored import Place, StoredRun
from flight.runfolder import layout
from flight.runfolder.weights import read_saved

__all__ = ["export_run"]

SUFFIXES = (".safetensors", ".pt", ".pth")


@typed
def export_run(
    run: Place,
    out: Place,
    *,
    round: int | None = None,
    client: int | str | None = None,
    overwrite: bool = False,
    config_dirs: Sequence[Place] = (),
    backbone: nn.Module | None = None,
) -> list[Path]:
    """Write a run's backbone, and its classifier if it has one, as files that load without flight.

    Args:
        run: The run folder.
        out: A folder, or the backbone's own .safetensors, .pt or .pth file. The other files go beside that one.
        round: The round whose saved encoder to export. By default it is the final one.
        client: A client's id or its site's name, for a run in which clients have models of their own.
        overwrite: Whether to replace files that are already there.
        config_dirs: The folders that the run was given as `--config-dir`, if it was built from classes of your own.
        backbone: A module that is built like the run's backbone, to take its weights. It is needed only if the run
            was made in Python from a backbone class of your own.

    Returns:
        The paths of the files that were written.
    """
    weights = Path(out).expanduser()
    if weights.is_dir() or not weights.suffix:
        weights /= "backbone.safetensors"
    if weights.suffix not in SUFFIXES:
        raise SetupError(f"{out}: name a folder, or a file that ends in {', '.join(SUFFIXES)}.")
    stored = StoredRun(run, round, config_dirs, backbone)
    chosen, data = stored.client(client), stored.section("data")
    encoder = stored.encoder(chosen)
    origin = {
        "run": stored.folder.resolve().name,
        "round": stored.round,
        "client": chosen,
        "flight": __version__,
    }
    files = backbone_files(encoder.backbone, weights, data, origin)
    doubts = list(encoder.doubts)
    try:
        kind = model_class(stored)
        if kind and stored.final and (found := classifier(stored, chosen)):
            name = "classifier" if weights.stem == "backbone" else f"{weights.stem}_classifier"
            files |= classifier_files(*found, encoder.backbone, weights.with_stem(name), data, origin)
    except SetupError as error:  # about the user's module, which the backbone's files do not need
        doubts.append(f"only its backbone is exported. {error}")
    else:
        if kind is None:
            saved = read_saved(stored.files[chosen])
            if any(not name.startswith(saved.metadata["backbone"]) for name in saved.state):
                doubts.append(
                    "only its backbone is exported, as flight cannot rebuild the rest of its module."
                )
        elif not stored.final and traits(kind).uses_labels:
            doubts.append(
                f"round {stored.round} was saved without the head. Leave out --round to export the classifier."
            )

    own = [stored.files[chosen].resolve(), *((stored.folder / name).resolve() for name in layout.PROTECTED)]
    if any(path.resolve().is_relative_to(kept) for path in files for kept in own):
        raise SetupError(f"{weights} would be among the run's own files. Name another place.")
    if (taken := [path for path in files if path.exists()]) and not overwrite:
        raise SetupError(f"{taken[0]} is already there. Name another place, or add --overwrite.")
    for doubt in doubts:
        warnings.warn(f"{stored.folder}: {doubt}", stacklevel=2)
    write_files(files)
    return list(files)
