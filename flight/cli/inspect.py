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
    from flight.experiment.experiment import build

    experiment = build(args.settings, config_dirs=args.config_dir)

    from flight.experiment.inspection import inspect_experiment

    for line in inspect_experiment(
        experiment, args.pictures or Path("runs", "inspect", experiment.folder.name)
    ):
        print(line)
    print(f"The settings are valid. `flight train` would write to {experiment.folder}")
    return 0
