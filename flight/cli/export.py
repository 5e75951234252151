"""Write a run's backbone with its preprocessing, in a form that loads without flight."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="RUN", help="a run folder")
    add("out", type=Path, metavar="OUT", help="a .safetensors, .pt or .pth file, or a folder")
    add("--round", type=int, metavar="R", help="the encoder saved at round R; default: the final one")
    add("--client", type=int, metavar="ID", help="whose backbone, where clients have their own")
    add("--overwrite", action="store_true", help="replace files that are already there")


def run(args: argparse.Namespace) -> int:
    from flight.experiment.evaluation.export import export_run

    paths = export_run(args.folder, args.out, args.round, args.client, args.overwrite)
    print(f"Wrote {paths[0]} and {paths[1].name}. {paths[2].name}, beside them, loads it without flight.")
    return 0
