"""Write a run's backbone with its preprocessing, and a supervised run's classifier, to load without flight."""

import argparse
from pathlib import Path

from flight.cli.train import add_config_dir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="RUN", help="a run folder")
    add("out", type=Path, metavar="OUT", help="a .safetensors, .pt or .pth file, or a folder")
    add("--round", type=int, metavar="R", help="the encoder saved at round R; default: the final one")
    add("--client", metavar="ID", help="an id or a site's name, where clients have models of their own")
    add("--overwrite", action="store_true", help="replace files that are already there")
    add_config_dir(parser)


def run(args: argparse.Namespace) -> int:
    from flight.experiment.evaluation.export import export_run

    paths = export_run(
        args.folder,
        args.out,
        round=args.round,
        client=args.client,
        overwrite=args.overwrite,
        config_dirs=args.config_dir,
    )
    loaders = " and ".join(path.name for path in paths if path.suffix == ".py")
    print(f"Wrote {', '.join(path.name for path in paths)} in {paths[0].parent}.")
    print(f"To load the weights without flight, see {loaders}.")
    return 0
