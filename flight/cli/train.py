"""Run an experiment, or continue it if its folder is there already.

flight train experiment=quickstart
flight train model=supervised aggregator=feddyn aggregator.alpha=0.1 rounds=20
flight train -m experiment=quickstart method=fedbyol,fedema seed=0,1,2 output=runs/sweep
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flight.cli.messages import explain, say
from flight.errors import SetupError
from flight.workers.ranks import find_ranks


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="`flight train --show` lists them")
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
    add("--cell", type=int, metavar="INDEX", help="with -m, run only this cell, counting from 0")
    add("--list", action="store_true", help="with -m, list the cells and train nothing")
    add("--show", action="store_true", help="print the settings and each group's choices, and train nothing")


def run(args: argparse.Namespace) -> int:
    from flight.config import overrides
    from flight.config.catalogue import Catalogue
    from flight.config.compose import load_settings
    from flight.config.naming import run_folder

    if not args.multirun and (args.cell is not None or args.list):
        raise SetupError("--cell and --list belong to a sweep: add -m.")
    catalogue = Catalogue(args.config_dir)
    grid = overrides.expand(args.settings) if args.multirun else [overrides.parse(args.settings)]
    if args.cell is not None and not 0 <= args.cell < len(grid):
        raise SetupError(f"--cell {args.cell}, but this sweep has cells 0 to {len(grid) - 1}.")
    swept = [key for key in grid[0] if any(cell[key] != grid[0][key] for cell in grid)]
    cells: dict[str, tuple[dict[str, Any], Path]] = {}
    for index in range(len(grid)) if args.cell is None else [args.cell]:  # all are checked before any trains
        settings = load_settings(grid[index], catalogue)
        label = " ".join([f"cell {index}", *(f"{key}={grid[index][key]}" for key in swept)])
        folder = run_folder(settings, args.multirun)
        if twin := next((other for other, (_, taken) in cells.items() if taken == folder), None):
            raise SetupError(
                f"{twin} and {label} are the same experiment, so they would share one folder. "
                "Sweep only settings that affect results, and give each of the others its own `output`."
            )
        cells[label] = (settings, folder)
    if args.show or args.list:
        for label, (settings, folder) in cells.items():
            print(f"{label}  {folder}" if args.list else _shown(settings, catalogue.files))
        return 0
    catalogue.make_importable()
    if args.multirun:
        return _sweep(cells)
    _train(*cells.popitem()[1])
    return 0


def _sweep(cells: Mapping[str, tuple[dict[str, Any], Path]]) -> int:
    failed = {}
    for label, (settings, folder) in cells.items():
        _tell(f"\n{label}")
        try:
            _train(settings, folder)
        except Exception as error:
            failed[label] = explain(error)
    _tell(f"\n{len(cells) - len(failed)} of {len(cells)} cells are finished.")
    for label in failed:
        _tell(f"Failed: {label}")
    if len(failed) < len(cells):
        _tell(f"For a table, run: flight compare {folder.parent}")
    return min(failed.values(), default=0)


def _train(settings: dict[str, Any], folder: Path) -> None:
    from flight.experiment.assembly import build_clients, build_federation
    from flight.runfolder.folder import read_summary
    from flight.tracking.progress import scores_text

    before = read_summary(folder)
    clients = build_clients(settings)
    federation = build_federation(settings, clients, folder)
    for line in clients.report:
        _tell(line)
    if not federation.fit(settings["rounds"]).is_server:
        return
    summary = read_summary(folder)
    outcome = "Already finished" if summary == before else "Finished"
    reason = f" ({summary['stop_reason']})" if summary["stop_reason"] else ""
    print(f"{outcome} after {summary['round']} rounds{reason}.  {scores_text(summary['last'])}", flush=True)
    for protocol in settings["evaluate"]:
        from flight.experiment.evaluation.evaluate import evaluate_run

        print(evaluate_run(folder, [f"protocol={protocol}"]), flush=True)
    if summary.get("wandb", {}).get("mode") == "offline":
        print(f"W&B ran offline. To upload the run: wandb sync {folder / 'wandb'}/offline-run-*")
    print(f"The results are in {folder}", flush=True)


def _tell(text: str) -> None:
    if find_ranks().rank == 0:
        say(text)


def _shown(settings: Mapping[str, Any], choices: Mapping[str, Mapping[str, Path]]) -> str:
    import yaml

    listed = "".join(f"# {group}: {', '.join(names)}\n" for group, names in choices.items())
    return listed + yaml.safe_dump(dict(settings), sort_keys=False, allow_unicode=True)
