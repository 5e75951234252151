"""Check the data and the settings of an experiment, show its partition, and train nothing."""

import argparse
from pathlib import Path

from flight.cli.train import add_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument(
        "--pictures",
        type=Path,
        metavar="DIR",
        help="where to save the pictures; default: runs/inspect/<run's name>",
    )


def run(args: argparse.Namespace) -> int:
    from flight.config import overrides
    from flight.config.catalogue import Catalogue
    from flight.config.compose import load_settings
    from flight.config.naming import run_folder

    catalogue = Catalogue(args.config_dir)
    settings = load_settings(overrides.parse(args.settings), catalogue)
    catalogue.make_importable()

    from flight.experiment.inspection import inspect_experiment

    folder = run_folder(settings)
    for line in inspect_experiment(settings, args.pictures or Path("runs", "inspect", folder.name)):
        print(line)
    print(f"The settings are valid. `flight train` would write to {folder}")
    return 0
