"""From a run folder to the files of its exported backbone."""

import warnings
from pathlib import Path

from flight import __version__
from flight.errors import SetupError
from flight.experiment.evaluation.plan import choose_round
from flight.runfolder import layout
from flight.runfolder.reading import find_runs, read_run

SUFFIXES = (".safetensors", ".pt", ".pth")


def export_run(folder: Path, out: Path, round: int | None, client: int | None, overwrite: bool) -> list[Path]:
    """Write the weights, their description and their loader, and return those three paths."""
    weights = out.expanduser()
    if weights.is_dir() or not weights.suffix:
        weights /= "backbone.safetensors"
    if weights.suffix not in SUFFIXES:
        raise SetupError(f"{out}: name a folder, or a file that ends in {', '.join(SUFFIXES)}.")
    (run, *others), _ = find_runs(folder)
    if others:
        raise SetupError(f"{folder} holds {1 + len(others)} runs. Name one, such as {run}.")
    record = read_run(run)
    round = choose_round(record, round)

    from flight.evaluation.encoders import SavedEncoder  # a refusal needs no torch
    from flight.evaluation.export import export_backbone, export_paths

    files = layout.encoder_files(run, None if record.finished and round == record.round else round, None)
    if client not in files:
        if None in files:
            raise SetupError(f"{run} has one global model. Leave out --client.")
        raise SetupError(f"{run} has a model for each client. Give --client, from 0 to {len(files) - 1}.")
    paths = export_paths(weights)
    own = [files[client].resolve(), *((run / name).resolve() for name in layout.PROTECTED)]
    if any(path.resolve().is_relative_to(kept) for path in paths for kept in own):
        raise SetupError(f"{weights} would be among the run's own files. Name another place.")
    if (taken := [path for path in paths if path.exists()]) and not overwrite:
        raise SetupError(f"{taken[0]} is already there. Name another place, or add --overwrite.")
    data = record.config.get("data")
    origin = {"run": run.resolve().name, "round": round, "client": client, "flight": __version__}
    encoder = SavedEncoder(files[client], round)
    for doubt in encoder.doubts:
        warnings.warn(f"{run}: {doubt}", stacklevel=2)
    export_backbone(encoder.backbone, weights, data if isinstance(data, dict) else {}, origin)
    return paths
