"""Turn runs into a table of mean ± standard deviation over seeds, and into curves."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from flight.errors import SetupError
from flight.files import write_atomic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", nargs="+", metavar="DIR", help="run folders, or folders to search for them")
    add("--format", choices=("markdown", "latex", "csv"), default="markdown", help="default: markdown")
    add("--metric", action="append", metavar="KEY", help="repeatable; default: test/top1, else knn/top1")
    add("--columns", metavar="KEY", help="spread this setting, such as partition, across the columns")
    add("--where", action="append", metavar="KEY=A,B", help="keep only runs with this setting; repeatable")
    add("--last", type=int, metavar="N", help="average each run over its last N rounds")
    add("--round", type=int, metavar="R", help="take the scores of round R")
    add("--best", metavar="KEY", help="take the scores of the round with the best KEY, such as val/top1")
    add(
        "--target",
        type=float,
        metavar="SCORE",
        help="add the rounds, megabytes and simulated time needed to reach SCORE",
    )
    add("--costs", action="store_true", help="add each whole run's megabytes and seconds of training")
    add(
        "--mode",
        action="append",
        metavar="KEY=max|min",
        help="which is better, where a metric's name does not tell; repeatable",
    )
    add("--digits", type=int, default=2, metavar="N", help="decimals to print; default: 2")
    add("--bold", action="store_true", help="set the best mean of each column in bold")
    add(
        "--show",
        action="append",
        metavar="KEY",
        help="add this setting, or method, to every label; repeatable",
    )
    add(
        "--rename",
        action="append",
        metavar="OLD=NEW",
        help="print NEW for a choice, setting or metric; repeatable",
    )
    add("--plot", type=Path, metavar="FILE", help="also draw the curves, to a .png, .pdf or .svg file")
    add(
        "--x",
        choices=("round", "bytes", "time"),
        help="the curves' horizontal axis, where time is simulated; default: round",
    )


def run(args: argparse.Namespace) -> int:
    if args.plot and args.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise SetupError(f"--plot {args.plot}: use a name that ends in .png, .pdf or .svg.")
    if args.x and not args.plot:
        raise SetupError("--x sets an axis of the curves. Add --plot FILE.")
    if args.bold and args.format == "csv":
        raise SetupError("CSV has no bold type. Drop --bold, or use another format.")
    where = {key: values.split(",") for key, values in _pairs("--where", args.where or ()).items()}
    names = _pairs("--rename", args.rename or ())
    modes = _pairs("--mode", args.mode or ())

    from flight.analysis import read_runs  # pandas is slow to import, and `flight --help` loads this module

    show = [*(args.show or ()), *([args.columns] if args.columns else ())]
    runs = read_runs(*args.folders).where(where).relabel(names, show)
    table = runs.table(
        args.metric,
        columns=args.columns,
        last=args.last,
        round=args.round,
        best=args.best,
        target=args.target,
        modes=modes,
        costs=args.costs,
    )
    if args.format == "csv":
        text = table.csv(args.digits)
    else:
        text = (table.latex if args.format == "latex" else table.markdown)(args.digits, args.bold)
    print(text, flush=True)
    for note in table.notes:
        print(f"Note: {note}", file=sys.stderr)
    if args.plot:
        figure = runs.plot(args.metric, columns=args.columns, x=args.x or "round")
        image = io.BytesIO()
        figure.savefig(image, format=args.plot.suffix[1:].lower(), dpi=200)
        try:
            write_atomic(args.plot, image.getvalue())
        except OSError as error:
            raise SetupError(f"Cannot write {args.plot}: {error.strerror}.") from error
        drawn = ", ".join(axes.get_ylabel() for axes in figure.axes if axes.get_ylabel())
        print(f"Drew {drawn} in {args.plot}.", file=sys.stderr)
    return 0


def _pairs(flag: str, items: Sequence[str]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in items:
        key, _, value = item.partition("=")
        if not key or not value:
            raise SetupError(f"{flag} {item}: write it as NAME=VALUE.")
        if key in pairs:
            raise SetupError(f"{flag} names {key} twice. Give it once.")
        pairs[key] = value
    return pairs
