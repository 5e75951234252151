"""Where jobs run. Results always come back in the order of the jobs, whoever finished first."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from flight.client.engine import Engine
from flight.core import Update, Weights, signals
from flight.core.codec import count_bytes, map_tensors
from flight.core.messages import Job
from flight.errors import Interrupted, RunError, SetupError
from flight.workers.links import SERVER, Links

AHEAD_BYTES = 256 * 2**20  # how far one worker may run ahead of the result that the server needs next


class OneProcess:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def map(
        self, make: Callable[[int], Job], costs: Sequence[float], together: int | None = None
    ) -> Iterator[Any]:
        return self._engine.run(map(make, range(len(costs))))


def balance(costs: Sequence[float], workers: int) -> list[int]:
    """A worker for each job: the longest first, each to the least loaded (and to rank 0 last, as it has more to do)."""
    loads = [(0.0, -rank) for rank in reversed(range(workers))]
    owners = [0] * len(costs)
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        load, rank = loads[0]
        owners[index] = -rank
        heapq.heapreplace(loads, (load + costs[index], rank))
    return owners


def deal(costs: Sequence[float], workers: int, together: int | None, width: int) -> list[list[list[int]]]:
    """Each worker's batches of jobs, in order: runs of `together` consecutive ones, or else any `width` of them."""
    groups = _cut(list(range(len(costs))), together or 1)
    totals = [sum(costs[index] for index in group) for group in groups]
    owners = balance(totals, workers) if len(groups) > 1 else [SERVER] * len(groups)
    shares: list[list[int]] = [[] for _ in range(workers)]
    for group, owner in zip(groups, owners, strict=True):
        shares[owner] += group
    return [_cut(share, together or width) for share in shares]


def _cut(items: list[int], length: int) -> list[list[int]]:
    return [items[start : start + length] for start in range(0, len(items), length)]


class ManyProcesses:
    """Rank 0's side: hands out jobs, does its own share, and raises as soon as any worker is in trouble."""

    def __init__(self, engine: Engine, links: Links) -> None:
        self._engine, self._links = engine, links
        self._tickets = itertools.count()
        self._running: dict[int, dict[int, str]] = {peer: {} for peer in links.peers}
        self._held: dict[int, Weights] = {}  # what each worker was sent last
        self._results: dict[int, Any] = {}
        engine.check = self._check

    def map(
        self, make: Callable[[int], Job], costs: Sequence[float], together: int | None = None
    ) -> Iterator[Any]:
        dealt = deal(costs, self._links.size, together, self._engine.width)
        owners = {index: rank for rank, batches in enumerate(dealt) for batch in batches for index in batch}
        tickets, waiting = [next(self._tickets) for _ in costs], [deque(batches) for batches in dealt]
        ahead: list[deque[int]] = [deque() for _ in waiting]  # bytes of the jobs begun and not yet yielded

        def take(rank: int) -> dict[int, Job]:
            busy = len(ahead[rank]) > (together or self._engine.width) and sum(ahead[rank]) >= AHEAD_BYTES
            if not waiting[rank] or busy:
                return {}
            jobs = {tickets[index]: make(index) for index in waiting[rank].popleft()}
            ahead[rank].extend(job.weights.nbytes + count_bytes(job.state) for job in jobs.values())
            return jobs

        for index, ticket in enumerate(tickets):
            while True:
                for peer in self._links.peers:
                    while jobs := take(peer):
                        self._send(peer, jobs)
                self._collect(wait=False)
                if ticket in self._results:
                    break
                if jobs := take(SERVER):
                    self._results.update(zip(jobs, self._engine.run(jobs.values()), strict=True))
                else:
                    self._collect(wait=True)
            ahead[owners[index]].popleft()
            yield self._results.pop(ticket)

    def _send(self, peer: int, jobs: dict[int, Job]) -> None:
        packed = {}
        for ticket, job in jobs.items():
            packed[ticket] = {
                **vars(job),
                "weights": None if self._held.get(peer) is job.weights else job.weights,
            }
            self._held[peer] = job.weights
            self._running[peer][ticket] = str(job)
        self._links.send(peer, {"jobs": packed})
        self._check()

    def _collect(self, wait: bool) -> None:
        device = self._engine.device
        while wait or not self._links.inbox.empty():
            wait = False
            peer, message = self._links.inbox.get()
            if "ticket" not in message:
                self._raise(peer, message)
            del self._running[peer][message["ticket"]]
            if "update" in message:
                result = Update(**message["update"])
                result.delta, result.buffers = map_tensors(
                    (result.delta, result.buffers), lambda t: t.to(device)
                )
            else:
                result = map_tensors(message["answer"], lambda tensor: tensor.to(device))
            self._results[message["ticket"]] = result

    def _check(self) -> None:
        signals.check()
        if self._links.alarms:
            self._collect(wait=False)

    def _raise(self, peer: int, message: dict[str, Any]) -> None:
        signals.check()
        if "signal" in message:
            raise Interrupted(message["signal"])
        if "error" in message:
            error = (SetupError if message["setup"] else RunError)(f"{message['error']} (on worker {peer})")
            raise error from (
                RuntimeError(f"On worker {peer}:\n{message['trace']}") if message["trace"] else None
            )
        doing = next(iter(self._running[peer].values()), "No client")
        raise RunError(
            f"Worker {peer} died, perhaps for want of memory. {doing} was in its hands. "
            "Repeat the command to continue from the last checkpoint."
        )
