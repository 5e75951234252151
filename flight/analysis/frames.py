"""Runs as tidy pandas frames."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from flight.analysis import measures, metrics
from flight.analysis.labels import Labels, text
from flight.metrics import SITE
from flight.runfolder.record import Record, number

CLIENT = re.compile(r"client/(\d+)/(.+)")
IDENTITY = ["run", "label", "seed", "status"]


def summary(labels: Labels) -> pd.DataFrame:
    runs = [run for experiment in labels.experiments for run in experiment.runs]
    evaluations = [
        measure
        for key in sorted(metrics.evaluated(runs))
        if not CLIENT.match(key)
        for measure in measures.evaluations(key, key, runs)
    ]
    lines = []
    for run, line in _identified(labels, unfinished=True):
        line["round"] = run.round
        # A mean over this frame must not take in the score at which an unfinished run happened to stop.
        if run.finished:
            line |= {key: value for key, value in run.last.items() if not CLIENT.match(key)}
            line |= {measure.title: number(measure.read(run)) for measure in evaluations}
        lines.append(line)
    settings = [experiment.settings for experiment in labels.experiments for _ in experiment.runs]
    merged = [
        line | {key: value for key, value in own.items() if key not in line}
        for line, own in zip(lines, settings, strict=True)
    ]
    return _frame(merged, ["round"])


def history(labels: Labels, unfinished: bool) -> pd.DataFrame:
    return _frame(
        [
            line | {key: value for key, value in row.items() if not CLIENT.match(key)}
            for run, line in _identified(labels, unfinished)
            for row in run.rows.values()
        ],
        ["round"],
    )


def client_history(labels: Labels, unfinished: bool) -> pd.DataFrame:
    lines = []
    for run, line in _identified(labels, unfinished):
        for index, row in run.rows.items():
            clients: dict[int, dict[str, Any]] = defaultdict(dict)
            for key, value in row.items():
                if value is not None and (match := CLIENT.match(key)):
                    clients[int(match[1])][match[2]] = value
            lines += [
                line | {"round": index} | _who(run, client) | clients[client] for client in sorted(clients)
            ]
    return _frame(lines, ["round", "client"])


def site_history(labels: Labels, unfinished: bool) -> pd.DataFrame:
    lines = []
    for run, line in _identified(labels, unfinished):
        for index, row in run.rows.items():
            sites: dict[str, dict[str, Any]] = defaultdict(dict)
            for key, value in row.items():
                if value is not None and (match := SITE.fullmatch(key)):
                    sites[match["site"]][(match["scope"] or "") + match["score"]] = value
            lines += [line | {"round": index, "site": site} | sites[site] for site in sorted(sites)]
    return _frame(lines, ["round", "site"])


def evaluations(labels: Labels) -> pd.DataFrame:
    lines = []
    for run, line in _identified(labels, unfinished=False):
        for name, evaluation in run.evaluations.items():
            settings = ", ".join(f"{key}={text(value)}" for key, value in sorted(evaluation.settings.items()))
            shared = line | {"evaluation": name, "round": evaluation.round, "settings": settings}
            for key, value in evaluation.metrics.items():
                match = CLIENT.match(key)
                client, metric = (int(match[1]), match[2]) if match else (None, key)
                lines.append(shared | _who(run, client) | {"metric": metric, "value": number(value)})
    frame = _frame(lines, ["evaluation", "round", "settings", "client", "metric", "value"])
    return frame.astype({"client": "Int64"})


def _who(run: Record, client: int | None) -> dict[str, Any]:
    named = client is not None and client < len(run.client_names)
    return {"client": client} | ({"site": run.client_names[client or 0]} if named else {})


def _identified(labels: Labels, unfinished: bool) -> Iterator[tuple[Record, dict[str, Any]]]:
    """Each run with the columns that say which it is: enough to group or facet by any varied setting."""
    varied = [key for key in labels.keys if any(key in shown for shown in labels.shown.values())]
    for experiment in labels.experiments:
        settings = {key: experiment.settings.get(key) for key in varied}
        for run in experiment.runs if unfinished else experiment.finished:
            values = run.location, labels.of(experiment), run.seed, run.status
            yield run, dict(zip(IDENTITY, values, strict=True)) | settings


def _frame(lines: list[dict[str, Any]], required: Sequence[str]) -> pd.DataFrame:
    frame = pd.DataFrame(lines) if lines else pd.DataFrame(columns=[*IDENTITY, *required])
    # A column of nothing but nulls would otherwise hold objects, on which arithmetic fails.
    return frame.astype({name: float for name in frame.columns if lines and frame[name].isna().all()})
