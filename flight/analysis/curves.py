"""Learning curves: the mean over seeds, in a band of one sample standard deviation."""

import io
import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from flight.analysis.experiments import Experiment
from flight.analysis.labels import Labels, order
from flight.analysis.measures import CLOCK, NOT_TRAINED
from flight.errors import SetupError, check_choice
from flight.runfolder.record import Record, number

# Okabe and Ito's palette, which colour-blind readers can tell apart, without its faint yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("solid", "dashed", "dashdot", (0, (5, 1, 1, 1, 1, 1)))
AXES = {
    "round": ("round", "round", 1.0),
    "bytes": ("bytes/total", "traffic (MB)", 1e6),
    "time": (CLOCK, "simulated time (s)", 1.0),
}
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


class Curves(Figure):
    """A figure that pyplot does not hold on to, and that still shows in Jupyter."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=110)
        return image.getvalue()

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        # Many publishers reject the Type 3 fonts that matplotlib embeds by default.
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*args, **kwargs)


def plot(labels: Labels, keys: Sequence[str], columns: str | None, x: str) -> Figure:
    """A row of panels for each metric, and a column of them for each value of `columns`."""
    check_choice("x", x, AXES)
    if x == "time":
        _check_clocks(labels)
    splits = {each: labels.split(each, columns) for each in labels.experiments}
    lines = _distinct(labels, [row for row, _ in splits.values()])
    pivots = _distinct(labels, [column for _, column in splits.values()])
    figure = Curves(layout="constrained")
    panels = figure.subplots(len(keys), len(pivots), sharey="row", squeeze=False)
    handles: dict[str, Line2D] = {}
    counts: dict[str, list[str]] = {line: [] for line in lines}
    for column, pivot in enumerate(pivots):
        for experiment, (row, own) in splits.items():
            if labels.line(own) == pivot:
                line = labels.line(row)
                counts[line].append(_count(experiment))
                for axes, key in zip(panels[:, column], keys, strict=True):
                    if drawn := _draw(axes, experiment.finished, key, x, lines.index(line)):
                        drawn.set_label(line)
                        handles.setdefault(line, drawn)
        for line in lines:
            counts[line] += ["0"] * (column + 1 - len(counts[line]))
        panels[0, column].set_title(pivot, fontsize="medium", **LITERAL)
        panels[-1, column].set_xlabel(AXES[x][1])
    if not handles:
        raise SetupError(f"No finished run has {' or '.join(keys)}, so there is nothing to plot.")
    for axes, key in zip(panels[:, 0], keys, strict=True):
        axes.set_ylabel(labels.rename(key), **LITERAL)
    for axes in panels.flat:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=x == "round", steps=[1, 2, 5, 10]))
    seeds = {line: each[0] if len(set(each)) == 1 else " | ".join(each) for line, each in counts.items()}
    entries = [
        f"{line or 'all runs'} (n={seeds[line]})" + ("" if line in handles else ": no curve")
        for line in lines
    ]
    blank = Line2D([], [], linestyle="none")
    _legend(figure, [handles.get(line, blank) for line in lines], entries, panels.shape)
    return figure


def _check_clocks(labels: Labels) -> None:
    for experiment in labels.experiments:
        if any(run.round and CLOCK not in run.last for run in experiment.finished):
            raise SetupError(
                f"There is no simulated time for {labels.of(experiment)}. Train with conditions=stragglers, "
                "conditions=dropout or aggregator=fedbuff, or leave those runs out with --where."
            )


def _draw(axes: Axes, runs: Sequence[Record], key: str, x: str, index: int) -> Line2D | None:
    # Only rounds that every seed logged: a mean over a changing set of seeds has jumps that no run made.
    rounds = [at for at in (runs[0].rows if runs else ()) if all(key in run.rows.get(at, {}) for run in runs)]
    values = np.array([[number(run.rows[at][key]) for at in rounds] for run in runs])
    if np.isnan(values).all():
        return None
    source, _, unit = AXES[x]
    costs = [[number(run.rows[at].get(source, math.nan if at else 0)) for at in rounds] for run in runs]
    where, mean = np.mean(costs, axis=0) / unit, values.mean(axis=0)
    spread = values.std(axis=0, ddof=1) if len(runs) > 1 else None
    colour = COLOURS[index % len(COLOURS)]
    if not where.any():  # the untrained encoder, or clients that send nothing: a level to compare with
        if spread is not None and np.isfinite(mean[-1]):
            axes.axhspan(mean[-1] - spread[-1], mean[-1] + spread[-1], color=colour, alpha=0.1, linewidth=0)
        return axes.axhline(mean[-1], color=colour, linestyle="dotted")
    if spread is not None:
        axes.fill_between(where, mean - spread, mean + spread, color=colour, alpha=0.18, linewidth=0)
    # Markers show how few scores a line joins, and a score between two gaps would be invisible without one.
    marker = "o" if len(rounds) <= 12 or np.isnan(mean).any() else None
    dashes = DASHES[index // len(COLOURS) % len(DASHES)]
    return axes.plot(where, mean, color=colour, linestyle=dashes, marker=marker, markersize=3)[0]


def _count(experiment: Experiment) -> str:
    finished, started = len(experiment.finished), len(experiment.runs)
    count = str(finished) if finished == started else f"{finished} of {started}"
    idle = sum(not run.trained for run in experiment.finished)
    return f"{count}, {idle} {NOT_TRAINED}" if idle else count


def _distinct(labels: Labels, settings: Sequence[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(labels.line(shown) for shown in sorted(settings, key=order)))


def _legend(figure: Figure, handles: Sequence[Line2D], entries: Sequence[str], shape: Sequence[int]) -> None:
    """Put the legend below the panels, and make the figure large enough for both."""
    entry_width = 0.7 + 0.07 * max(map(len, entries))
    width = max(1.4 + 3.2 * shape[1], entry_width)
    across = min(len(entries), int(width // entry_width))
    figure.set_size_inches(width, 0.6 + 2.5 * shape[0] + 0.21 * math.ceil(len(entries) / across))
    legend = figure.legend(
        handles, entries, loc="outside lower center", ncols=across, frameon=False, fontsize=9
    )
    for entry in legend.get_texts():
        entry.set(**LITERAL)
