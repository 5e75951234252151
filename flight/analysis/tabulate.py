"""Choosing a table's measures and filling its cells."""

from collections.abc import Sequence

from flight.analysis import measures, metrics
from flight.analysis.directions import Directions
from flight.analysis.experiments import Experiment
from flight.analysis.labels import Labels, order
from flight.analysis.measures import NOT_TRAINED, Measure
from flight.analysis.table import Cell, Column, Row, Table
from flight.errors import SetupError, check_count
from flight.runfolder.record import is_number


def choose_measures(
    labels: Labels,
    names: str | Sequence[str] | None,
    last: int | None,
    round: int | None,
    best: str | None,
    target: float | None,
    directions: Directions,
) -> tuple[list[Measure], list[str]]:
    """The measures that the options ask for, and what a reader should know about them."""
    runs = [run for experiment in labels.experiments for run in experiment.runs]
    keys, evaluated = metrics.resolve(names, labels.experiments), metrics.evaluated(runs)
    per_round = [key for key in keys if key not in evaluated]
    _check(labels, per_round, last, round, best, target)
    chosen, notes = [], []
    for key in keys:
        title = labels.rename(key)
        if key in evaluated:
            chosen += (ways := measures.evaluations(key, title, runs))
            if len(ways) > 1:
                notes.append(f"{key} was evaluated in {len(ways)} ways, and each has a column of its own.")
        elif last is not None:
            chosen.append(measures.mean_of_last(key, title, last))
            notes += _window_notes(labels, key, last)
        elif round is not None:
            chosen.append(measures.at_round(key, title, round))
        elif best is not None:
            chosen.append(measures.at_best(key, title, best, directions.needed(best, "--best")))
        else:
            chosen.append(measures.final(key, title))
    if target is not None:
        key = per_round[0]
        chosen += measures.costs(key, labels.rename(key), target, directions.needed(key, "--target"), runs)
        if any(key not in row for run in runs if run.finished for row in run.rows.values() if row["round"]):
            notes.append(
                f"Some rounds have no {key}, so the target may have been reached earlier than shown."
            )
    if len({measure.title for measure in chosen}) < len(chosen):
        raise SetupError("Two metrics would get the same heading. Rename them differently.")
    return chosen, notes


def tabulate(
    labels: Labels,
    chosen: Sequence[Measure],
    columns: str | None,
    notes: Sequence[str],
    directions: Directions,
) -> Table:
    signs = {each.key: -1 if each.key is None else directions.of(each.key) for each in chosen}
    splits = {each: labels.split(each, columns) for each in labels.experiments}
    rows = {labels.line(row): row for row, _ in sorted(splits.values(), key=lambda split: order(split[0]))}
    pivots = [labels.line(column) for _, column in sorted(splits.values(), key=lambda split: order(split[1]))]
    cells: dict[tuple[str, Column], Cell] = {}
    found = list(notes)
    for experiment, (row, pivot) in splits.items():
        for measure in chosen:
            place = (
                labels.line(row),
                Column(measure.title, labels.line(pivot), signs[measure.key], measure.key),
            )
            if place in cells:
                raise SetupError(f"Two experiments would share the cell of {labels.of(experiment)}.")
            cells[place] = cell = _cell(experiment, measure)
            lacking = [
                f"seed {run.seed} {cell.gaps[run.seed]}"
                for run in experiment.finished
                if run.seed in cell.gaps
            ]
            if lacking:
                found.append(f"{labels.of(experiment)}: {measure.title}: {', '.join(lacking)}.")
    heads = [
        Column(each.title, pivot, signs[each.key], each.key)
        for each in chosen
        for pivot in dict.fromkeys(pivots)
    ]
    body = [
        Row(
            line or "all runs",
            {labels.rename(heading): part for heading, part in labels.parts(row).items()},
            [cells.get((line, column)) for column in heads],
        )
        for line, row in rows.items()
    ]
    return Table(body, heads, found)


def _cell(experiment: Experiment, measure: Measure) -> Cell:
    cell = Cell()
    for run in experiment.runs:
        reading = measure.read(run) if run.finished else "failed" if run.status == "failed" else "unfinished"
        if isinstance(reading, str):
            cell.gaps[run.seed] = reading
        else:
            cell.values[run.seed] = reading
            if not run.trained:
                cell.marks[run.seed] = NOT_TRAINED
    return cell


def _check(
    labels: Labels,
    per_round: Sequence[str],
    last: int | None,
    round: int | None,
    best: str | None,
    target: float | None,
) -> None:
    given = [name for name, value in (("last", last), ("round", round), ("best", best)) if value is not None]
    if len(given) > 1:
        raise SetupError(f"{' and '.join(given)} each say which rounds count. Give one of them.")
    if not per_round and (given or target is not None):
        option = given[0] if given else "target"
        raise SetupError(f"{option} needs a metric that is logged round by round, such as knn/top1.")
    if last is not None:
        check_count("last", last)
    if round is not None:
        check_count("round", round, least=0)
    if target is not None and not is_number(target):
        raise SetupError(f"target={target!r}: use a finite number.")
    if best is not None:
        if not best.startswith("val/"):
            raise SetupError(
                f"best={best}: use a validation score such as val/top1. Test data picks no round."
            )
        metrics.resolve(best, labels.experiments)


def _window_notes(labels: Labels, key: str, last: int) -> list[str]:
    runs = [run for experiment in labels.experiments for run in experiment.finished if run.round]
    counts = sorted({len(measures.window(run, key, last)) for run in runs} - {0})
    if counts in ([], [last]):
        return []
    return [f"The last {last} rounds of a run hold {' or '.join(map(str, counts))} scores of {key}."]
