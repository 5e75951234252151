"""Grouping runs into experiments: the same settings and data, and one run for each seed."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from flight.errors import SetupError
from flight.runfolder.record import SOURCE, Record, number

KNN = ("knn/k", "knn/temperature", "knn/layer")


@dataclass(eq=False)
class Experiment:
    settings: dict[str, Any]
    runs: list[Record] = field(default_factory=list)  # by seed
    notes: list[str] = field(default_factory=list)

    @property
    def finished(self) -> list[Record]:
        return [run for run in self.runs if run.finished]

    @property
    def untrained(self) -> bool:
        return self.settings.get("rounds") == 0


def identity(value: Any) -> str:
    """Text that is equal for equal settings, and tells 1 from "1" and from True."""
    return json.dumps(value, sort_keys=True, default=str)


def group(records: Iterable[Record]) -> list[Experiment]:
    alike: dict[str, list[Record]] = defaultdict(list)
    settings = {}
    for record, own in _with_settings(list(records)):
        alike[key := identity(own)].append(record)
        settings[key] = own
    experiments = []
    for key, members in alike.items():
        known = {run.source for run in members if run.source is not None}
        by_source: dict[str | None, list[Record]] = defaultdict(list)
        for run in members:
            # A run that died before it read its data is a gap in its experiment, not another experiment.
            unread = run.source is None and not run.finished and len(known) == 1
            by_source[min(known) if unread else run.source].append(run)
        experiments += [_experiment(settings[key], runs, source) for source, runs in by_source.items()]
    return experiments


def _with_settings(records: Sequence[Record]) -> Iterator[tuple[Record, dict[str, Any]]]:
    """Seeds that each start from their own seed of one experiment belong together, as do seeds that share a start."""
    paired = [record.paired_settings for record in records]
    seeds = defaultdict(set)
    for record, settings in zip(records, paired, strict=True):
        seeds[identity(settings)].add(record.seed)
    for record, settings in zip(records, paired, strict=True):
        yield record, settings if len(seeds[identity(settings)]) > 1 else record.settings


def _experiment(settings: dict[str, Any], records: Sequence[Record], source: str | None) -> Experiment:
    experiment = Experiment(settings | ({} if source is None else {SOURCE: source}))
    for seed in sorted({run.seed for run in records}):
        copies = [run for run in records if run.seed == seed]
        kept, *others = sorted(
            copies, key=lambda run: (not run.finished, 0 if run.finished else -len(run.rows))
        )
        for other in others:
            kept = _absorb(kept, other, experiment.notes)
        experiment.runs.append(kept)
        if not kept.finished:
            state = (
                "is still running or was killed" if kept.status == "running" else f"is marked {kept.status}"
            )
            when = "before round 0" if kept.round is None else f"at round {kept.round}"
            why = f": {kept.detail.rstrip('.')}" if kept.detail else ""
            experiment.notes.append(f"seed {seed} is left out. {kept.location} {state} {when}{why}.")
        elif kept.detail:
            experiment.notes.append(f"seed {seed} stopped at round {kept.round}: {kept.detail.rstrip('.')}.")
        if kept.finished:
            experiment.notes += [f"seed {seed} {flaw}." for flaw in _flaws(kept)]
    _check_monitors(experiment.finished)
    if len(versions := {run.version for run in experiment.finished if run.version}) > 1:
        experiment.notes.append(f"its seeds come from flight versions {', '.join(sorted(versions))}.")
    return experiment


def _flaws(run: Record) -> Iterator[str]:
    """What makes a finished run's scores less than they seem."""
    if not run.trained:
        yield f"did not train: no round of {run.location} changed a weight, so its score is the untrained model's"
    elif run.idle_rounds:
        yield f"changed no weight in {run.idle_rounds} of its {run.round} rounds"
    for prefix, count in run.trained_on.items():
        yield f"has {prefix}/... scored on {count} examples that it also learnt from"
    for name, evaluation in run.evaluations.items():
        if evaluation.doubt:
            yield f"has an evaluation {name} that {evaluation.doubt}"


def _absorb(kept: Record, other: Record, notes: list[str]) -> Record:
    """Count a second copy of a run once, keeping any evaluation that only it has."""
    note = f"seed {kept.seed} counts once: {kept.location} is used, not {other.location}."
    if not other.finished:
        notes.append(note)
        return kept
    trained_apart = _disagreements(kept.last, other.last)
    if trained_apart and kept.from_python:
        raise _unlike(kept, other, f"seed, but end with {trained_apart[0]}")
    differences = list(trained_apart)
    for name in sorted(kept.evaluations.keys() & other.evaluations.keys()):
        mine, theirs = kept.evaluations[name], other.evaluations[name]
        if (mine.round, mine.settings) == (theirs.round, theirs.settings):
            differences += _disagreements(mine.metrics, theirs.metrics)
        else:
            note += f" Their {name} evaluations have different settings."
    notes.append(note + (f" Their scores disagree: {'; '.join(differences)}." if differences else ""))
    # An evaluation describes one encoder, so it cannot be lent to a copy that trained differently.
    return kept if trained_apart else replace(kept, evaluations=other.evaluations | kept.evaluations)


def _check_monitors(runs: Sequence[Record]) -> None:
    """A kNN monitor that was built in Python is not among the settings, but logs its own."""
    scored = [run for run in runs if run.from_python and "knn/top1" in run.last]
    for run in scored[1:]:
        for key in KNN:
            if (first := scored[0].last.get(key)) != run.last.get(key):
                raise _unlike(scored[0], run, f"are scored with {key} {first} against {run.last.get(key)}")


def _unlike(one: Record, other: Record, evidence: str) -> SetupError:
    return SetupError(
        f"{one.location} and {other.location} were made in Python with the same settings and {evidence}. "
        'Record what differs, as in Federation(config={"partition": "iid"}) or, for a finished run, as a '
        "line in its config.yaml; or leave one of them out."
    )


def _disagreements(mine: Mapping[str, Any], theirs: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} {mine[key]} against {theirs[key]}"
        for key in sorted(mine.keys() & theirs.keys())
        if not key.startswith(("client/", "time/", "update/", "features/", "projection/"))
        and not (math.isnan(number(mine[key])) and math.isnan(number(theirs[key])))
        and not math.isclose(number(mine[key]), number(theirs[key]), rel_tol=1e-9)
    ]
