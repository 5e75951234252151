"""Refuses a run whose results would depend on its workers or on a restart, through state that nobody declared."""

import warnings
from typing import Any

from typing_extensions import Self

from flight.core import Callback, Round, Run
from flight.core.usercode.carrying import REMEDY, RESTARTS, WORKERS, Watch, finding, refusal
from flight.core.usercode.contents import glance
from flight.core.usercode.reach import Place

UNDECLARED = "undeclared_state"  # in the summary: each such place's name, with a hash of what it held


class Guard(Callback):
    """Made once a run is restored, and before anything is written. One process that runs straight is only warned."""

    def __init__(self, run: Run, brief: Any, spawns: bool, launched: bool) -> None:
        self._watch, self._start = Watch(brief, run.plan.callbacks), max(len(run.rows), 1)
        self._several, self._launched = spawns or launched, launched
        self._known: dict[str, list[Place]] = {}
        stored = {} if run.done else run.summary.get(UNDECLARED, {})
        for name, held in stored.items():
            places = self._watch.named(name)
            if places and _hash(places) != held:
                raise refusal([name], RESTARTS)
            if places:  # the same objects go on in the same process, and have lost nothing
                self._known[name] = places

    def begun(self) -> Self:
        """What `on_fit_start` has changed reaches spawned workers, but not a launcher's other ranks."""
        if not self._launched:
            self._watch.remember()
        return self

    def on_round_end(self, round: Round) -> None:
        run, watch = round.run, self._watch
        last = round.number == run.plan.rounds or run.stop_reason is not None
        if last or (round.number - self._start) % watch.every == 0:
            carried = watch.carried()
            round.carried = list(map(str, carried))
            if carried and self._several:
                raise refusal(round.carried, WORKERS)
            new = [str(place) for place in carried if not watch.flow.is_restored(place)]
            if new := [name for name in new if name not in self._known]:
                self._report(new)
        if self._known:
            run.summary[UNDECLARED] = {name: _hash(places) for name, places in self._known.items()}

    def _report(self, names: list[str]) -> None:
        if self._start > 1:
            raise refusal(names, RESTARTS)
        warnings.warn(
            f"{finding(names)} So this run cannot be continued or given several workers. To mend it, {REMEDY}",
            stacklevel=2,
        )
        self._known |= {name: self._watch.named(name) for name in names}


def _hash(places: list[Place]) -> str:
    return glance([glance(place.value) for place in places])
