"""Run an experiment, or continue it if its folder is there already.

flight train experiment=quickstart
flight train model=supervised aggregator=feddyn aggregator.alpha=0.1 rounds=20
flight train -m experiment=quickstart method=fedbyol,fedema seed=0,1,2 output=runs/sweep
"""

import argparse
from collections.abc import Mapping
from typing import Any

from flight.cli.messages import explain
from flight.errors import Interrupted, SetupError


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="`flight train --show` lists them")
    add_config_dir(parser)


def add_config_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config-dir", action="append", default=[], metavar="DIR", help="your own config files"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    add = parser.add_argument
    add(
        "-m",
        "--multirun",
        action="store_true",
        help="sweep over comma lists and ranges, one folder for each cell",
    )
    add(
        "--overwrite",
        action="store_true",
        help="replace the run in the folder instead of continuing it, unless Slurm or torchrun restarted the job",
    )
    add("--cell", type=int, metavar="INDEX", help="with -m, run only this cell, counting from 0")
    add("--list", action="store_true", help="with -m, list the cells and train nothing")
    add("--show", action="store_true", help="print the settings and each group's choices, and train nothing")


def run(args: argparse.Namespace) -> int:
    from flight.experiment.experiment import build
    from flight.experiment.sweep import build_sweep

    if not args.multirun:
        if args.cell is not None or args.list:
            raise SetupError("--cell and --list belong to a sweep: add -m.")
        experiment = build(args.settings, config_dirs=args.config_dir)
        if args.show:
            print(_shown(experiment.settings, args.config_dir))
        else:
            _fit(experiment, args.overwrite)
        return 0
    cells = build_sweep(args.settings, args.config_dir, args.cell)
    if not (args.show or args.list):
        return _sweep(cells, args.overwrite)
    for label, cell in cells.items():
        print(f"{label}  {cell.folder}" if args.list else _shown(cell.settings, args.config_dir))
    return 0


def _fit(experiment: Any, overwrite: bool) -> None:
    from flight.server.final_models import models_unwanted

    with models_unwanted():
        experiment.fit(overwrite)


def _sweep(cells: dict[str, Any], overwrite: bool) -> int:
    from flight.experiment.experiment import tell
    from flight.experiment.parts import check_own

    for cell in cells.values():
        check_own(cell.settings)
    labels, failed = list(cells), {}
    parent = cells[labels[-1]].folder.parent
    for label in labels:
        tell(f"\n{label}")
        try:
            _fit(cells.pop(label), overwrite)  # and its data leave memory
        except (Interrupted, KeyboardInterrupt):
            if overwrite and cells:
                tell(f"Not replaced yet, so any earlier run is still there: {'; '.join(cells)}")
            raise
        except Exception as error:
            failed[label] = explain(error)
    tell(f"\n{len(labels) - len(failed)} of {len(labels)} cells are finished.")
    for label in failed:
        tell(f"Failed: {label}")
    if len(failed) < len(labels):
        tell(f"For a table, run: flight compare {parent}")
    return min(failed.values(), default=0)


def _shown(settings: Mapping[str, Any], config_dirs: list[str]) -> str:
    import yaml

    from flight.config.catalogue import Catalogue

    files = Catalogue(config_dirs).files
    listed = "".join(f"# {group}: {', '.join(names)}\n" for group, names in files.items())
    return listed + yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)
