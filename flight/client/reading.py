"""Reads batches under seeds of their own, in this process or in loader workers, to the same bits."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from flight.core import Visit, seeding
from flight.core.batches import fetcher
from flight.core.current import CurrentVisit, during
from flight.core.loaders import Loaded


class Request(NamedTuple):
    visit: CurrentVisit
    rows: list[int]
    seed: int


class _AllData:
    """Every client's data as one set, whose items are batches."""

    def __init__(self, datasets: Sequence[Any]) -> None:
        self._datasets = datasets

    def __getitem__(self, request: Request) -> Any:
        return _read(self._datasets[request.visit.client or 0], request)


class Readers:
    """The workers start on first use and serve all visits. Visits that run side by side each borrow a set."""

    def __init__(self, datasets: Sequence[Any], workers: int) -> None:
        self._datasets, self._workers = datasets, workers
        self._idle: list[Any] = []
        self._all: list[Any] = []

    def read(
        self, visit: Visit, batches: list[list[int]], seeds: list[int], check: Callable[[], None]
    ) -> Any:
        whose = CurrentVisit(visit.client, visit.round)
        requests = [Request(whose, rows, seed) for rows, seed in zip(batches, seeds, strict=True)]
        if self._workers and visit.client is not None and visit.data is self._datasets[visit.client]:
            return self._in_workers(requests, visit.device, check)
        return (_read(visit.data, request) for request in requests)

    def _in_workers(
        self, requests: list[Request], device: torch.device, check: Callable[[], None]
    ) -> Iterator[Any]:
        loader = self._idle.pop() if self._idle else self._new_loader(device)
        loader.sampler[:] = requests
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings(
                    "ignore", "This DataLoader will create|This process .* is multi-threaded"
                )
                batches = iter(loader)
            yield from batches
        except RuntimeError:
            check()  # a signal to the whole job ends the workers first
            raise
        finally:
            self._idle.append(loader)

    def _new_loader(self, device: torch.device) -> Any:
        loader: Any = DataLoader(
            _AllData(self._datasets),  # type: ignore[arg-type]
            batch_size=None,
            sampler=[],
            num_workers=self._workers,
            collate_fn=_as_it_is,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the global one
            persistent_workers=True,
        )
        self._all.append(loader)
        return loader

    def close(self) -> None:
        for loader in self._all:
            if loader._iterator is not None:
                loader._iterator._shutdown_workers()
        self._all, self._idle = [], []


def _read(data: Any, request: Request) -> Any:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a worker, since sums round by it
    try:
        with seeding.seeded(request.seed), during(request.visit):
            return (
                data.read(request.rows)
                if isinstance(data, Loaded)
                else fetcher(data)(torch.tensor(request.rows))
            )
    finally:
        torch.set_num_threads(threads)


def _as_it_is(batch: Any) -> Any:
    return batch
