"""Sees whether visits leave undeclared state behind for later visits."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

from flight.core.messages import Job
from flight.core.seeding import GENERATORS
from flight.core.usercode.contents import glance
from flight.core.usercode.flow import Flow
from flight.core.usercode.reach import Place, Reach
from flight.errors import SetupError

PLACES_A_ROUND = 100  # with more to look at, some rounds are passed over
WORKERS = "Each worker has a copy of its own, so the results would depend on `workers`. Use workers=1, or"
RESTARTS = "No checkpoint holds that, so the run would not go on as it began. Use another `output`, and"
REMEDY = (
    "keep a client's values in `visit.state` and the server's in a callback's `state_dict`, and draw from `visit.rng` "
    "or from the global generators, which each visit seeds. If no result depends on it, list its name in a class "
    "attribute `scratch_attributes`."
)


def roots(brief: Any) -> list[Any]:
    """What a visit starts from: each client's data, the rest of an engine's brief, and last the module."""
    factory, module = (None, brief.new_model) if brief.same_model else (brief.new_model, brief.new_model(0))
    return [*brief.data, brief.rules, brief.local, factory, module]


class Watch:
    """Remembers the places that a visit can read, as they are before this process's first visit.

    Attributes:
        every: The rounds from one look at all of them to the next.
    """

    def __init__(self, brief: Any, callbacks: Sequence[Any] = ()) -> None:
        starts = roots(brief)
        reach = Reach([*starts, *map(type, callbacks)])
        self.flow = flow = Flow(reach)
        self._drawing = {place for place, _ in reach.generators}
        owners = [*reach.objects, *((space, None) for space in reach.spaces)]
        names, declared = flow.read | flow.telling, set()
        found: list[tuple[Place, int | None]] = [(cell, None) for cell in reach.cells]
        for owner, root in owners:
            found += [(Place(owner, name), root) for name in sorted(names & {*vars(owner), *flow.written})]
            listed = vars(owner).get("scratch_attributes")
            declared |= {*listed} if isinstance(listed, Collection) else set()
        self._places: dict[int | None, list[Place]] = {}  # by the client whose data holds them
        for place, root in [*reach.generators, *(each for each in found if self._is_telling(each[0]))]:
            if root != len(starts) - 1 and place.name not in declared:  # a module is reset before each visit
                client = root if root is not None and root < len(brief.data) else None
                self._places.setdefault(client, []).append(place)
        self._looked: set[Any] = set()
        self.remember()
        self.every = 1 + len(self._before) // PLACES_A_ROUND

    def _is_telling(self, place: Place) -> bool:
        if isinstance(place.value, GENERATORS):
            return place.name in self.flow.read
        if place.name not in self.flow.telling or place.name.startswith("__"):
            return False
        is_code = isinstance(place.value, type | ModuleType | property | FunctionType)
        return self.flow.is_written(place) or (place.exists and not is_code)

    def remember(self) -> None:
        self._before = {place: glance(place.value) for places in self._places.values() for place in places}

    def carried(self, places: Iterable[Place] | None = None) -> list[Place]:
        """The places, of all or of those given, that have changed and on which results can depend."""
        looked = self._before if places is None else places
        changed = [place for place in looked if glance(place.value) != self._before[place]]
        return [place for place in changed if place in self._drawing or self.flow.carries(place, changed)]

    def named(self, name: str) -> list[Place]:
        return [place for place in self._before if str(place) == name]

    def after(self, jobs: Sequence[Job], results: Iterable[Any]) -> Iterator[Any]:
        """A worker's results. It refuses before the last one, so that the round cannot be stored."""
        for number, result in enumerate(results, 1):
            if number == len(jobs) and self._before and (carried := self.carried(self._due(jobs))):
                raise refusal(list(map(str, carried)), WORKERS)
            yield result

    def _due(self, jobs: Sequence[Job]) -> list[Place] | None:
        """Everything after a round's first visit and first query here, and a client's data after its first visit."""
        turn, is_first = (jobs[0].round, jobs[0].rule is None), not self._looked
        new = {job.client for job in jobs if job.rule is None} - self._looked
        everything = turn not in self._looked and (is_first or jobs[0].round % self.every == 0)
        self._looked |= {turn, *new}
        return None if everything else [place for client in new for place in self._places.get(client, ())]


def finding(names: Sequence[str]) -> str:
    listed = list(dict.fromkeys(names))
    verb = "changes" if len(listed) == 1 else "change"
    return f"{', '.join(listed[:4])} {verb} during the run, and later visits read what is left there."


def refusal(names: Sequence[str], reason: str) -> SetupError:
    return SetupError(f"{finding(names)} {reason} {REMEDY}")
