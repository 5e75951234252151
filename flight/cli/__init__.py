"""The `flight` command. Each subcommand imports what is slow only once its arguments are checked."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from flight import __version__
from flight.cli.messages import explain, is_write_error, show_warning
from flight.errors import FlightError, Interrupted, nearest

COMMANDS = {
    "train": "run, or continue, an experiment or a sweep",
    "inspect": "check data and settings, show the partition, and train nothing",
    "evaluate": "score a run's encoder by kNN, a linear probe or fine-tuning",
    "compare": "turn runs into a table over seeds, and into curves",
    "predict": "write a run's labels and probabilities, or its features, for a folder of images",
    "export": "write a backbone, and a classifier, that load without flight",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 failed, 2 refused, and 128 plus the signal's number if stopped."""
    words = list(sys.argv[1:] if argv is None else argv)
    if not words or words[0] not in COMMANDS:
        parser = _overview()
        if words and not words[0].startswith("-"):
            parser.error(f"{words[0]} is not a command.{nearest(words[0], COMMANDS)}")
        parser.parse_args(words or ["--help"])
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show is no failure
        sys.stdout.reconfigure(errors="backslashreplace")
    command = import_module(f"flight.cli.{words[0]}")
    parser = argparse.ArgumentParser(
        f"flight {words[0]}",
        description=command.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    command.add_arguments(parser)
    args = parser.parse_intermixed_args(words[1:])
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            return command.run(args)
    except (FlightError, Interrupted, KeyboardInterrupt) as error:
        return explain(error, overwrites=words[0] == "train" and args.overwrite)
    except BrokenPipeError:  # as in `flight compare runs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        if not is_write_error(error):
            raise
        return explain(error)


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "flight",
        description="Federated learning research on PyTorch Lightning.",
        epilog="Start with: flight train experiment=quickstart",
    )
    parser.add_argument("--version", action="version", version=f"flight {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, job in COMMANDS.items():
        commands.add_parser(name, help=job)
    return parser
