"""Whether more of a metric is better, by the user's word, the runs' records or its name."""

from collections.abc import Mapping, Sequence

from flight.analysis import metrics
from flight.analysis.experiments import Experiment
from flight.errors import SetupError, check_choice
from flight.metrics import MODES, declared_direction, direction


class Directions:
    def __init__(self, experiments: Sequence[Experiment], modes: Mapping[str, str] | None) -> None:
        if not isinstance(modes, Mapping | None):
            raise SetupError(f'modes={modes!r}: give a mode for each metric, as in {{"val/score": "min"}}.')
        self._runs = [run for experiment in experiments for run in experiment.runs]
        self._given = {}
        for name, mode in (modes or {}).items():
            check_choice(f"--mode {name}", mode, MODES)
            self._given[metrics.resolve(name, experiments)[0]] = MODES[mode]

    def of(self, key: str) -> int:
        """1, -1, or 0 if nothing tells or the runs contradict each other."""
        if key in self._given:
            return self._given[key]
        # What one run declares also serves an older one, which could not.
        declared = {declared_direction(key, run.directions) for run in self._runs} - {0}
        return direction(key) if not declared else declared.pop() if len(declared) == 1 else 0

    def needed(self, key: str, option: str) -> int:
        if not (sign := self.of(key)):
            raise SetupError(unknown(key, option))
        return sign


def unknown(key: str, option: str) -> str:
    return (
        f"{option} needs to know whether a higher {key} is better, and flight cannot tell. Give --mode {key}=max "
        f'or --mode {key}=min; in Python, table(modes={{"{key}": "max"}}).'
    )
