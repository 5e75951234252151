"""The seam between a process and the way in which it trains its clients."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from lightning import LightningModule

from flight.client.reading import Readers
from flight.core import ClientRule, LocalTraining, Plan
from flight.core.current import CurrentVisit, during
from flight.core.loaders import Loaded
from flight.core.messages import Job
from flight.errors import FlightError, RunError, SetupError


@dataclass(frozen=True)
class Brief:
    """The part of a plan that an engine needs."""

    seed: int
    schedule_rounds: int
    data: Sequence[Any]
    clients_per_round: int
    local: LocalTraining
    precision: str
    new_model: Callable[[int], LightningModule]
    same_model: bool
    rules: Sequence[ClientRule]
    readers: Readers

    @classmethod
    def of(cls, plan: Plan) -> "Brief":
        workers = plan.local.loader_workers
        if workers is None and not plan.local.stack:
            workers = max((data.workers for data in plan.data if isinstance(data, Loaded)), default=0)
        facts = {name: getattr(plan, name) for name in cls.__dataclass_fields__ if name != "readers"}
        return cls(**facts, readers=Readers(plan.data, int(workers or 0)))


class Engine(Protocol):
    """Runs jobs, each as a pure function of what it holds.

    Attributes:
        width: How many visits it takes at once.
        check: Called before each batch. It raises if the work should be abandoned.
    """

    brief: Brief
    device: torch.device
    width: int
    check: Callable[[], None]

    def run(self, jobs: Iterable[Job]) -> Iterator[Any]:
        """An Update for each visit and an answer for each query, in the order of the jobs."""


@contextmanager
def blamed(work: object) -> Iterator[None]:
    """Have any error say in which work, such as a job, it arose. A job is also the `current_visit`."""
    try:
        with during(CurrentVisit(work.client, work.round)) if isinstance(work, Job) else nullcontext():
            yield
    except SetupError as error:
        raise SetupError(f"{work}: {error}") from error
    except FlightError:
        raise
    except Exception as error:
        raise RunError(f"{work} failed with {type(error).__name__}: {error}") from error
