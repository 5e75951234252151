"""A progress bar in a terminal or a notebook, and a line for each round elsewhere."""

import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
from rich import progress
from rich.console import Console

from flight.core import Callback, Round, Run, Update

SHOWN = {
    "privacy/epsilon": ".3g",
    "train/loss": ".4f",
    "knn/top1": ".2f",
    "val/top1": ".2f",
    "test/top1": ".2f",
    "test/balanced_accuracy": ".2f",
    "unseen/top1": ".2f",
}


def scores_text(row: Mapping[str, Any]) -> str:
    return "  ".join(f"{key} {row[key]:{form}}" for key, form in SHOWN.items() if row.get(key) is not None)


class Heading(Callback):
    """Says where and how the clients are about to train."""

    def on_fit_start(self, run: Run) -> None:
        local = run.plan.local
        name = f" ({torch.cuda.get_device_name(run.device)})" if run.device.type == "cuda" else ""
        stack = f" and local.stack={local.stack}" if local.stack else ""
        line = f"Training on {run.device}{name} with local.loop={local.loop}{stack}. {run.plan.loop_reason}"
        print(line.strip(), file=sys.stderr, flush=True)


class Progress(Callback):
    row_may_wait = True
    _bar: progress.Progress | None = None

    def on_fit_start(self, run: Run) -> None:
        self._latest: dict[str, Any] = {}
        for row in run.rows:
            self._latest.update({key: row[key] for key in SHOWN if key in row})
        self._first, self._started = max(len(run.rows) - 1, 0), time.monotonic()
        console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._console, self._bar = console, None
        if run.rows:
            console.print(f"Continuing after round {self._first}.")
        if console.is_terminal or console.is_jupyter:
            columns = (
                progress.TextColumn("{task.description:7}"),
                progress.BarColumn(bar_width=20),
                progress.MofNCompleteColumn(),
                progress.TextColumn("{task.fields[note]}", markup=False),
            )
            self._bar = progress.Progress(
                *columns, console=console, refresh_per_second=4, redirect_stdout=False
            )
            self._rounds = self._bar.add_task("rounds", total=run.plan.rounds, completed=self._first, note="")
            self._clients = self._bar.add_task("clients", total=run.plan.clients_per_round, note="")
            self._bar.start()

    def on_round_start(self, round: Round) -> None:
        if self._bar is not None:
            self._bar.update(self._clients, total=len(round.cohort), completed=0)

    def on_update(self, update: Update, round: Round) -> None:
        if self._bar is not None:
            self._bar.advance(self._clients)

    def on_row(self, row: Mapping[str, Any], run: Run) -> None:
        number, rounds = row["round"], run.plan.rounds
        left = ""
        if number == self._first:
            self._started = time.monotonic()
        elif number < rounds:
            seconds = (time.monotonic() - self._started) / (number - self._first) * (rounds - number)
            left = f"{timedelta(seconds=round(seconds))} left"
        if self._bar is None:
            count = row.get("sampling/distinct")
            clients = f"{count} client{'s' * (count != 1)}" if number else "untrained"
            parts = (f"round {number}/{rounds}", clients, scores_text(row), left)
            self._console.print("  ".join(filter(None, parts)))
            return
        self._latest.update({key: row[key] for key in SHOWN if key in row})
        self._bar.update(self._rounds, completed=number, note=left)
        self._bar.update(self._clients, note=scores_text(self._latest))

    def on_fit_end(self, run: Run) -> None:
        if self._bar is not None:
            self._bar.stop()
