"""Write a run's backbone with its preprocessing, in a form that loads without flight."""

import argparse
from pathlib import Path

from flight.errors import SetupError

SUFFIXES = (".safetensors", ".pt", ".pth")
RUNS_OWN = (
    "model.safetensors",
    "clients",
    "encoders",
    "checkpoints",
    "summary.json",
    "partition.json",
    "evaluations.json",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="RUN", help="a run folder")
    add("out", type=Path, metavar="OUT", help="a .safetensors, .pt or .pth file, or a folder")
    add("--round", type=int, metavar="R", help="the encoder saved at round R; default: the final one")
    add("--client", type=int, metavar="ID", help="whose backbone, where clients have their own")
    add("--overwrite", action="store_true", help="replace files that are already there")


def run(args: argparse.Namespace) -> int:
    weights = args.out.expanduser()
    if weights.is_dir() or not weights.suffix:
        weights /= "backbone.safetensors"
    if weights.suffix not in SUFFIXES:
        raise SetupError(f"{args.out}: name a folder, or a file that ends in {', '.join(SUFFIXES)}.")

    from flight.experiment.evaluation.plan import choose_round
    from flight.runfolder.reading import find_runs, read_run

    folders, _ = find_runs(args.folder)
    if len(folders) > 1:
        raise SetupError(f"{args.folder} holds {len(folders)} runs. Name one, such as {folders[0]}.")
    record = read_run(folders[0])
    round = choose_round(record, args.round)

    from flight import __version__
    from flight.evaluation.encoders import SavedEncoder, encoder_files
    from flight.evaluation.export import export_backbone, export_paths

    files = encoder_files(folders[0], None if record.finished and round == record.round else round, None)
    if args.client not in files:
        if None in files:
            raise SetupError(f"{folders[0]} has one global model. Leave out --client.")
        raise SetupError(
            f"{folders[0]} has a model for each client. Give --client, from 0 to {len(files) - 1}."
        )
    paths = export_paths(weights)
    own = [files[args.client].resolve(), *((folders[0] / name).resolve() for name in RUNS_OWN)]
    if any(path.resolve().is_relative_to(kept) for path in paths for kept in own):
        raise SetupError(f"{weights} would be among the run's own files. Name another place.")
    if (taken := [path for path in paths if path.exists()]) and not args.overwrite:
        raise SetupError(f"{taken[0]} is already there. Name another place, or add --overwrite.")
    data = record.config.get("data")
    origin = {"run": folders[0].resolve().name, "round": round, "client": args.client, "flight": __version__}
    backbone = SavedEncoder(files[args.client], round).backbone
    export_backbone(backbone, weights, data if isinstance(data, dict) else {}, origin)
    print(f"Wrote {paths[0]} and {paths[1].name}. {paths[2].name}, beside them, loads it without flight.")
    return 0
