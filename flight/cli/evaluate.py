"""Score the encoders of runs by kNN, a linear probe or fine-tuning, and add the results to the runs."""

import argparse
import re
import sys
from pathlib import Path

from flight.cli.train import add_config_dir
from flight.errors import FlightError, SetupError
from flight.experiment.evaluation.settings import PROTOCOLS, parse

SETTINGS = """\
settings of every protocol:
  fraction=0.1      the share of the labels to learn from; finetune: what the run set aside, else 0.01
  round=N           the encoder saved at round N instead of the final one
  data=NAME         another data set, with its data.* settings
  split=holdout     each client's own images against its own hold-out
  name=NAME         what the result is called
  overwrite=true    replace a result of that name
  accelerator=, threads=
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "words",
        nargs="+",
        metavar="RUN|KEY=VALUE",
        help="run folders, or folders to search for finished runs; then protocol=NAME and other settings",
    )
    add_config_dir(parser)
    parser.epilog = (
        "".join(
            f"protocol={name:9}{' '.join(f'{key}={str(value).lower()}' for key, value in options.items())}\n"
            for name, options in PROTOCOLS.items()
        )
        + f"\n{SETTINGS}"
    )


def run(args: argparse.Namespace) -> int:
    # A folder's name may hold an equals sign too.
    overrides = [word for word in args.words if re.match(r"[\w.]+=", word) and not Path(word).is_dir()]
    request = parse(overrides)

    from flight.experiment.evaluation.evaluate import evaluate_run
    from flight.runfolder.reading import find_runs, read_run

    told: set[str] = set()

    def score(folder: Path) -> None:
        outcome = evaluate_run(folder, overrides, config_dirs=args.config_dir)
        for line in outcome.entry.get("details", {}).get(
            "report", ()
        ):  # on images that `train` has not reported
            if line not in told:
                told.add(line)
                print(line, file=sys.stderr)
        print(f"{folder}: {outcome}", flush=True)

    folders, notes = find_runs(*(word for word in args.words if word not in overrides))
    for note in notes:
        print(f"Note: {note}", file=sys.stderr)
    if len(folders) == 1:
        score(folders[0])
        return 0
    scored, errors = 0, []
    for folder in folders:
        try:
            if request.round is None and not (record := read_run(folder)).finished:
                print(f"Note: {folder} is left out: its status is {record.status}.", file=sys.stderr)
                continue
            score(folder)
            scored += 1
        except FlightError as error:
            errors.append(error)
            print(f"{folder}: not evaluated. {error}", file=sys.stderr)
    if errors:
        kind = SetupError if all(isinstance(error, SetupError) for error in errors) else FlightError
        raise kind(f"{len(errors)} of {len(folders)} runs could not be evaluated, for the reasons above.")
    if not scored:
        raise SetupError(f"None of the {len(folders)} runs has finished. Repeat the `flight train` command.")
    return 0
