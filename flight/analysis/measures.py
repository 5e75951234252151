"""The ways of reducing one finished run to one number."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from flight.analysis.experiments import identity
from flight.analysis.labels import text
from flight.runfolder.record import Record, number

NO_SCORE = "without a score"
NOT_REACHED = "never reached it"
NOT_TRAINED = "did not train"
NO_CLOCK = "without a clock"
CLOCK = "clock/total"

Reading = float | str  # the number, or why there is none


@dataclass(frozen=True)
class Measure:
    title: str
    read: Callable[[Record], Reading]
    key: str | None  # the metric whose direction it has; None for a cost


def final(key: str, title: str) -> Measure:
    # Never an earlier round's score: a run that diverged at its end must show as a gap.
    return Measure(title, lambda run: _score(run.last.get(key)), key)


def at_round(key: str, title: str, round: int) -> Measure:
    return Measure(f"{title} at round {round}", lambda run: _score(run.rows.get(round, {}).get(key)), key)


def window(run: Record, key: str, last: int) -> list[int]:
    """Those of the last rounds that have `key`. Round 0 is among them only if nothing was trained."""
    end = run.round or 0
    return [
        index for index, row in run.rows.items() if key in row and min(end, max(1, end - last + 1)) <= index
    ]


def mean_of_last(key: str, title: str, last: int) -> Measure:
    def read(run: Record) -> Reading:
        values = [number(run.rows[index][key]) for index in window(run, key, last)]
        return _score(fmean(values)) if values else NO_SCORE

    return Measure(f"{title}, last {last} rounds", read, key)


def at_best(key: str, title: str, guide: str, sign: int) -> Measure:
    """The score in the earliest round in which `guide` was at its best."""

    def read(run: Record) -> Reading:
        rows = [row for row in run.rows.values() if not math.isnan(number(row.get(guide)))]
        return _score(max(rows, key=lambda row: sign * row[guide]).get(key)) if rows else NO_SCORE

    return Measure(f"{title} at best {guide}", read, key)


def costs(key: str, title: str, target: float, sign: int, runs: Sequence[Record]) -> list[Measure]:
    """The rounds, the traffic and any simulated time until `key` is first seen at `target` or better."""

    def until(cost: str, unit: float) -> Callable[[Record], Reading]:
        def read(run: Record) -> Reading:
            if cost == CLOCK and run.round and CLOCK not in run.last:
                return NO_CLOCK
            for index, row in run.rows.items():
                if sign * number(row.get(key)) >= sign * target:
                    return _score(number(row.get(cost, 0 if index == 0 else None)) / unit)
            scored = any(not math.isnan(number(row.get(key))) for row in run.rows.values())
            return NOT_REACHED if scored else NO_SCORE

        return read

    timed = any(CLOCK in run.last for run in runs)
    goal = f"{title} {'>=' if sign > 0 else '<='} {target:.12g}"
    return [
        Measure(f"rounds to {goal}", until("round", 1), None),
        Measure(f"MB to {goal}", until("bytes/total", 1e6), None),
        *([Measure(f"simulated seconds to {goal}", until(CLOCK, 1), None)] if timed else []),
    ]


def totals() -> list[Measure]:
    """The traffic of the whole run, and the time of its rounds without their evaluations."""

    def megabytes(run: Record) -> Reading:
        return _score(number(run.last.get("bytes/total")) / 1e6) if run.round else 0.0

    def seconds(run: Record) -> Reading:
        rounds = range(1, (run.round or 0) + 1)
        return _score(math.fsum(number(run.rows.get(index, {}).get("time/round")) for index in rounds))

    return [Measure("MB in all", megabytes, None), Measure("training seconds in all", seconds, None)]


def evaluations(key: str, title: str, runs: Sequence[Record]) -> list[Measure]:
    """One measure for each distinct way in which `key` was evaluated, so that no mean mixes two."""
    found = {
        run.location: (run, evaluation)
        for run in runs
        for evaluation in run.evaluations.values()
        if key in evaluation.metrics and run.finished
    }
    # An evaluation that borrows its run's seed is the same procedure for every seed.
    own_seeds = all(evaluation.settings.get("seed") == run.seed for run, evaluation in found.values())
    ways: dict[str, dict[str, Any]] = {}
    scores: dict[str, dict[str, Reading]] = {}
    for location, (run, evaluation) in found.items():
        way = {name: value for name, value in evaluation.settings.items() if name != "seed" or not own_seeds}
        if evaluation.round not in (None, run.round):
            way["round"] = evaluation.round
        ways[identity(way)] = way
        scores.setdefault(identity(way), {})[location] = _score(evaluation.metrics[key])
    names = sorted({name for way in ways.values() for name in way})
    telling = [name for name in names if len({identity(way.get(name)) for way in ways.values()}) > 1]

    def measure(way: dict[str, Any], own: dict[str, Reading]) -> Measure:
        told = [
            f"{name}={text(way[name])}"
            if name in way
            else f"{name}={'last' if name == 'round' else text(None)}"
            for name in names
            if name in telling or name == "round"
        ]
        return Measure(
            f"{title} ({', '.join(told)})" if told else title,
            lambda run: own.get(
                run.location, "evaluated otherwise" if run.location in found else "not evaluated"
            ),
            key,
        )

    return [measure(ways[way], scores[way]) for way in sorted(ways)] or [measure({}, {})]


def _score(value: Any) -> Reading:
    return NO_SCORE if math.isnan(number(value)) else number(value)
