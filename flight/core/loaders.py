"""Data sets that bring their own batching: a collate function, or all that a DataLoader says.

Both are data sets themselves, so whatever reads rows can read them.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from itertools import chain, count, islice
from numbers import Integral
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
)

from flight.core import seeding
from flight.core.batches import TRANSFERS, fingerprint, in_order, spaced
from flight.core.contracts import Fingerprinted, offers
from flight.core.describe import content_hash
from flight.core.flavours import has_own
from flight.core.readers import reader
from flight.errors import SetupError


class Collated(Subset[Any]):
    """The examples of `dataset` at `indices`, which `collate` makes into batches."""

    def __init__(
        self, dataset: Any, collate: Callable[[Any], Any], indices: Sequence[int] | None = None
    ) -> None:
        super().__init__(dataset, range(len(dataset)) if indices is None else indices)
        self.collate = collate

    def get_batch(self, rows: Tensor) -> Any:
        return self.read([self.indices[row] for row in rows.tolist()])

    def read(self, indices: list[int]) -> Any:
        """The batch of these items of the whole data set."""
        whole: Any = self.dataset
        at_once = reader(whole) == "__getitems__"
        return self.collate(whole.__getitems__(indices) if at_once else [whole[index] for index in indices])

    def fingerprint(self) -> str:
        source: Any = self.dataset
        while type(source) is Subset:
            source = source.dataset
        hashable = type(source) is TensorDataset or offers(source, Fingerprinted)
        with seeding.seeded(0):
            sample = self.get_batch(spaced(self, 32)) if len(self) else None
        return content_hash(
            torch.tensor(list(self.indices)), [sample], hashable and fingerprint(self.dataset)
        )


class Loaded(Collated):
    """A DataLoader's examples, with its sampler. The loader itself is never iterated, and so never changed.

    Attributes:
        batches: How many an epoch has.
        batch_size: The size of the largest.
        workers: The loader's `num_workers`.
        source: The data module that gave the loader, if one did.
    """

    def __init__(self, name: str, loader: DataLoader[Any], source: Any = None) -> None:
        self.dataset, self._sampler = loader.dataset, loader.batch_sampler
        self.workers, self.source = loader.num_workers, source
        first = self._drawn(self._own_sampler(0), 0, 0)
        if odd := [index for index in chain(*first) if not isinstance(index, Integral)]:
            raise SetupError(
                f"The sampler of {name} gives a {type(odd[0]).__name__}. Let it give whole numbers."
            )
        self.batches, self.batch_size = len(first), max(map(len, first), default=0)
        self._order = content_hash(first)
        super().__init__(loader.dataset, loader.collate_fn, self._examples(first))
        if type(self._sampler) is not BatchSampler:  # a length that varies should show before training
            list(islice(self.epochs(0), 4))

    def _examples(self, first: list[list[int]]) -> Sequence[int]:
        """Those that the sampler draws from. Clients may well have samplers over one common data set."""
        sampler: Any = self._own_sampler(0)
        if type(sampler) is BatchSampler:
            inner: Any = sampler.sampler
            if type(inner) in (SequentialSampler, RandomSampler):
                return range(len(inner.data_source))
            if type(inner) is WeightedRandomSampler:
                return inner.weights.nonzero().flatten().tolist()
            first = self._drawn(BatchSampler(inner, sampler.batch_size, drop_last=False), 0, 0)
        return sorted(set(chain(*first)))

    def epochs(self, seed: int, first: int = 0) -> Iterator[list[list[int]]]:
        """For each epoch from `first` on, the indices of each of its batches."""
        sampler = self._own_sampler(seed)
        for epoch in count(first):
            if len(batches := self._drawn(sampler, seed, epoch)) != self.batches:
                raise SetupError(
                    f"A loader's {type(sampler).__name__} gave {len(batches)} batches, and at first {self.batches}. "
                    "Let it give equally many in each epoch."
                )
            yield batches

    def _own_sampler(self, seed: int) -> Any:
        """A copy that shares only the data, with new streams in any generator that it holds."""
        shared: dict[int, Any] = {}
        whole: Any = self.dataset
        while whole is not None and id(whole) not in shared:
            shared[id(whole)], whole = whole, getattr(whole, "dataset", None)
        memo = dict(shared)
        sampler = deepcopy(self._sampler, memo)
        seeding.reseed(
            (each for each in memo.values() if isinstance(each, seeding.GENERATORS)), seed, "sampler"
        )
        return sampler

    @staticmethod
    def _drawn(sampler: Any, seed: int, epoch: int) -> list[list[int]]:
        with seeding.seeded(seeding.derive(seed, "epoch", epoch)):
            for each in (getattr(sampler, "sampler", None), sampler):
                if callable(set_epoch := getattr(each, "set_epoch", None)):
                    set_epoch(epoch)
            return [[i.item() if hasattr(i, "item") else i for i in batch] for batch in sampler]

    def fingerprint(self) -> str:
        return content_hash(super().fingerprint(), self._order, type(self.source).__name__)


def batch_size_of(data: Any, otherwise: int) -> int:
    return data.batch_size if isinstance(data, Loaded) else otherwise


def source_of(data: Any) -> Any:
    """The data module from which a set comes, or None."""
    return data.source if isinstance(data, Loaded) else None


def lend_hooks(data: Any, model: Any) -> None:
    """Give a module the transfer hooks of this set's data module, if it has one, and of no other."""
    own, source = vars(model), source_of(data)
    for hook in TRANSFERS:
        if source is not None and has_own(source, hook):
            own[hook] = MethodType(_lent(source, hook), model)
        elif hasattr(own.get(hook), "lender"):
            del own[hook]


def _lent(source: Any, hook: str) -> Callable[..., Any]:
    def call(model: Any, *args: Any) -> Any:
        source.trainer = model._trainer
        try:
            return getattr(source, hook)(*args)
        finally:
            source.trainer = None

    vars(call)["lender"] = source
    return call


def scored_batches(data: Any, batch_size: int) -> Iterator[tuple[Any, int]]:
    """(batch, its size) for a module's scoring step: a loader's own batches, or else batches of that size."""
    if isinstance(data, Loaded):
        return ((data.read(indices), len(indices)) for indices in next(data.epochs(0)))
    return in_order(data, batch_size, seeding.CPU)
