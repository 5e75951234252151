"""A set of runs, and the frames, tables and figures made from it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from flight.analysis import frames
from flight.analysis import metrics as naming
from flight.analysis.directions import Directions
from flight.analysis.experiments import group
from flight.analysis.labels import Labels, order
from flight.analysis.measures import totals
from flight.analysis.selection import select
from flight.analysis.table import Table
from flight.analysis.tabulate import choose_measures, tabulate
from flight.errors import SetupError, nearest
from flight.runfolder.reading import find_runs, read_run
from flight.runfolder.record import METHOD, Record

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Runs:
    """A set of runs, from which come tables, curves and pandas frames. `read_runs` and `read_wandb` make one.

    Runs whose settings differ only in the seed form one experiment, which is labelled by the settings that set it
    apart from the others. A run that was found twice counts once, and `len` gives the number of runs.
    """

    def __init__(
        self,
        records: Iterable[Record],
        skipped: Sequence[str] = (),
        show: Sequence[str] = (),
        names: Mapping[str, str] | None = None,
    ) -> None:
        self._records, self._skipped = list(records), skipped
        self._show, self._names = show, dict(names or {})
        self._experiments = group(self._records)
        for experiment in self._experiments if "method" in show else ():
            if methods := {str(run.config["method"]) for run in experiment.runs if run.config.get("method")}:
                experiment.settings[METHOD] = " or ".join(sorted(methods))
        shown = self._labels().shown
        self._experiments.sort(key=lambda experiment: order(shown[experiment]))

    def __len__(self) -> int:
        return sum(len(experiment.runs) for experiment in self._experiments)

    def __repr__(self) -> str:
        heading = f"{len(self)} runs of {len(self._experiments)} experiments"
        return "\n".join([heading, *(f"Note: {note}" for note in self.notes)])

    @property
    def notes(self) -> list[str]:
        """Sentences that say what was left out or counted once, and which differences the labels do not show."""
        labels = self._labels()
        notes = list(self._skipped)
        seeds = {run.seed for run in self._records}
        for experiment in self._experiments:
            notes += [f"{labels.of(experiment)}: {note}" for note in experiment.notes]
            if absent := sorted(seeds - {run.seed for run in experiment.runs}):
                notes.append(
                    f"{labels.of(experiment)}: there is no run with seed {', '.join(map(str, absent))}."
                )
        if any(len(each.finished) > 1 and each.runs[0].from_python for each in self._experiments):
            notes.append(
                "Runs made in Python are pooled by their settings alone. If their data or partitions "
                "differ by more than the seed, say so in Federation(config=...)."
            )
        notes += [f"{name} stands for {labels.line(meant)}." for name, meant in labels.meant.items() if meant]
        if labels.implied:
            notes.append(
                f"These settings change with the data, model or backbone: {', '.join(labels.implied)}."
            )
        if labels.derived:
            notes.append(f"These settings change with those in the labels: {', '.join(labels.derived)}.")
        return notes

    def where(self, settings: Mapping[str, Any]) -> "Runs":
        """Return only the runs that have certain settings.

        Args:
            settings: The wanted value of each setting, as in `{"partition": "iid", "seed": [0, 1]}`. A list stands
                for any of its items, and None for a setting that is unset. A value that no run has is refused.
        """
        return Runs(select(self._records, settings), self._skipped, self._show, self._names)

    def relabel(self, names: Mapping[str, str] | None = None, show: str | Sequence[str] = ()) -> "Runs":
        """Return the same runs with other labels in their tables and figures.

        Args:
            names: What to print for choices, settings and metrics, as in `{"fedema": "FedEMA"}`.
            show: Settings to show in the labels even if they would be left out. "method" puts the name of each run's
                `method` preset in place of the settings that follow from it.
        """
        show = [*self._show, *([show] if isinstance(show, str) else show)]
        plain = Runs(self._records, show=show)._labels()
        choices = [
            {str(each.settings[key]) for each in plain.experiments if key in each.settings}
            for key in plain.keys
            if key.endswith(".name")
        ]
        headings = {key.removesuffix(".name") for key in plain.keys}
        known = headings.union(*choices, naming.logged(self._records), naming.evaluated(self._records))
        merged = dict(self._names)
        for old, new in (names or {}).items():
            if old not in known and f"eval/{old}" not in known:
                raise SetupError(f"Cannot rename {old}: these runs have no such name.{nearest(old, known)}")
            merged[old if old in known else f"eval/{old}"] = new
        for rivals in (*choices, headings):
            if len({merged.get(name, name) for name in rivals}) < len(rivals):
                clash = ", ".join(f"{name}={merged[name]}" for name in sorted(rivals) if name in merged)
                raise SetupError(f"Renaming {clash} would give unlike things the same name.")
        return Runs(self._records, self._skipped, show, merged)

    def summary(self) -> pd.DataFrame:
        """Return a frame with a row for each run: its status, its settings and, if it finished, its last scores."""
        return frames.summary(self._labels())

    def history(self, unfinished: bool = False) -> pd.DataFrame:
        """Return a frame with a row for each finished run and round, and a column for each metric.

        Args:
            unfinished: Whether to include runs that are still going, were interrupted or have failed.
        """
        return frames.history(self._labels(), unfinished)

    def client_history(self, unfinished: bool = False) -> pd.DataFrame:
        """Return a frame with a row for each finished run, round and client that logged something in that round.

        If clients have names, the column `site` holds them.

        Args:
            unfinished: Whether to include runs that are still going, were interrupted or have failed.
        """
        return frames.client_history(self._labels(), unfinished)

    def site_history(self, unfinished: bool = False) -> pd.DataFrame:
        """Return a frame with a row for each finished run, round and site, with that site's scores.

        Unseen sites, which never train, are included.

        Args:
            unfinished: Whether to include runs that are still going, were interrupted or have failed.
        """
        return frames.site_history(self._labels(), unfinished)

    def evaluations(self) -> pd.DataFrame:
        """Return a frame with a row for each score that `flight evaluate` gave a finished run, each client's too."""
        return frames.evaluations(self._labels())

    def table(
        self,
        metrics: str | Sequence[str] | None = None,
        *,
        columns: str | None = None,
        last: int | None = None,
        round: int | None = None,
        best: str | None = None,
        target: float | None = None,
        modes: Mapping[str, str] | None = None,
        costs: bool = False,
    ) -> Table:
        """Summarise each experiment over its finished seeds, as `flight compare` does.

        A run's score is that of its last round, unless one of `last`, `round` and `best` says otherwise.

        Args:
            metrics: The key of a metric or a list of keys, such as "test/top1" or "eval/linear/top1". By default it
                is `test/top1` for classifiers and `knn/top1` for encoders.
            columns: A setting whose values are spread across the columns, such as "partition".
            last: Take the mean of the scores in this many last rounds.
            round: Take the score of this round.
            best: Take the score of the round in which this validation metric, such as "val/top1", was best.
            target: Add the rounds and the traffic that it took to reach this value, for the first metric that is
                logged round by round.
            modes: "max" or "min" for each metric whose name does not tell whether more is better.
            costs: Whether to add the megabytes that a whole run sent, and the seconds that its rounds took without
                their evaluations.
        """
        runs = self if metrics else self._by_default()
        labels, directions = runs._labels(columns), Directions(runs._experiments, modes)
        chosen, notes = choose_measures(labels, metrics, last, round, best, target, directions)
        chosen += totals() if costs else []
        return tabulate(labels, chosen, columns, self.notes + notes, directions)

    def plot(
        self, metrics: str | Sequence[str] | None = None, *, columns: str | None = None, x: str = "round"
    ) -> "Figure":
        """Return a Matplotlib figure of each experiment's curve, as the mean ± sample deviation of its finished seeds.

        Args:
            metrics: The key of a metric or a list of keys, with the same default as in `table`. Scores from `flight
                evaluate` have no curve and are passed over. If none is left, the default is drawn.
            columns: A setting that gets one panel for each of its values.
            x: What the horizontal axis shows: "round", the traffic in "bytes", or the simulated "time".
        """
        from flight.analysis.curves import plot  # a table alone should not wait for matplotlib

        evaluated = naming.evaluated(self._records)
        keys = [key for key in naming.resolve(metrics, self._experiments) if key not in evaluated]
        runs = self if metrics and keys else self._by_default()
        return plot(runs._labels(columns), keys or naming.resolve(None, self._experiments), columns, x)

    def _by_default(self) -> "Runs":
        """Unless it is asked for, an encoder's `test/top1` stays out of the classifiers' column."""
        records = [replace(run, rows=naming.without_votes(run.rows)) for run in self._records]
        return Runs(records, self._skipped, self._show, self._names)

    def _labels(self, columns: str | None = None) -> Labels:
        return Labels(self._experiments, [*self._show, *([columns] if columns else [])], self._names)


def read_runs(*folders: str | os.PathLike[str]) -> Runs:
    """Read run folders, for tables, curves and pandas frames.

    Args:
        *folders: Folders that are runs, or that hold runs at any depth. Of two finished copies of a run, the first
            that is found is used.
    """
    found, notes = find_runs(*folders)
    return Runs(map(read_run, found), notes)
