"""From the data sets, DataLoaders and data modules that the user gave to data sets."""

import warnings
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from flight.client.stand_in import StandIn
from flight.core import seeding
from flight.core.batches import fetcher, inputs_and_labels, spaced, transferred
from flight.core.contracts import Classifies, offers
from flight.core.copying import copy_module
from flight.core.flavours import has_own, is_a
from flight.core.loaders import Collated, Loaded, lend_hooks, scored_batches
from flight.errors import FlightError, SetupError

_STEPS = {"val": "validation_step", "test": "test_step"}


class Opener:
    """Opens whatever it is given where a data set may stand. Anything else is left for the checks that follow."""

    def __init__(self, collate: Callable[[Any], Any] | None, seed: int) -> None:
        self._collate, self._seed = collate, seed
        self._loaders: dict[int, dict[str, Any]] = {}  # of each data module, which is set up once

    def one(self, name: str, data: Any, part: str) -> Any:
        """`part` says which loader of a data module is meant: "train", "val" or "test"."""
        if is_a(data, "LightningDataModule"):
            if part not in (loaders := self._loaders_of(data)):
                raise SetupError(
                    f"{name} is a {type(data).__name__}, which has no {part}_dataloader. Define one."
                )
            return _loaded(f"{name}.{part}_dataloader()", loaders[part], _attachable(data))
        if isinstance(data, DataLoader):
            return _loaded(name, data)
        indexed = (
            hasattr(data, "__len__")
            and hasattr(data, "__getitem__")
            and not isinstance(data, IterableDataset)
        )
        return Collated(data, self._collate) if self._collate and indexed else data

    def each(self, name: str, sets: Any, part: str) -> Any:
        if isinstance(sets, Mapping):
            return {key: self.one(f"{name}[{key!r}]", data, part) for key, data in sets.items()}
        plain = not isinstance(sets, list | tuple)
        return (
            sets if plain else [self.one(f"{name}[{index}]", data, part) for index, data in enumerate(sets)]
        )

    def pair(self, name: str, pair: Any) -> Any:
        """(what is learnt from, what is scored)."""
        if is_a(pair, "LightningDataModule"):
            pair = (pair, pair)
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            return pair
        lacks_test = is_a(pair[1], "LightningDataModule") and "test" not in self._loaders_of(pair[1])
        return self.one(name, pair[0], "train"), self.one(name, pair[1], "val" if lacks_test else "test")

    def for_knn(self, given: Any) -> Any:
        """(bank, queries). A `collate_fn` that draws views for training does not serve them."""
        pair = self.pair("knn_data", given)
        if not isinstance(pair, tuple):
            return pair
        return tuple(data.dataset if type(data) is Collated and _draws_views(data) else data for data in pair)

    def pairs(self, name: str, pairs: Any) -> Any:
        if isinstance(pairs, Mapping):
            return {key: self.pair(name, pair) for key, pair in pairs.items()}
        return [self.pair(name, pair) for pair in pairs] if isinstance(pairs, list | tuple) else pairs

    def brought(self, clients: Any, part: str, model: Any, given: bool) -> list[Any] | None:
        """The clients' own "val" or "test" sets, if their data modules have any and the module can be scored."""
        having = [part in self._loaders.get(id(data), ()) for data in clients] if self._loaders else []
        if not any(having):
            return None
        if given:
            return _unused(part, "other data were given for that")
        pairs = enumerate(zip(clients, having, strict=True))
        sets: list[Any] = [
            self.one(f"datasets[{index}]", data, part) if has else [] for index, (data, has) in pairs
        ]
        with seeding.seeded(0):
            module = model if isinstance(model, nn.Module) else model(0)
            if not is_a(module, "LightningModule"):  # which is refused later
                return None
            steps = any(has_own(module, step) for step in _STEPS.values())
            if steps or offers(module, Classifies) or _gives_logits(module, sets):
                return sets
        return _unused(part, f"{type(module).__name__} has no {_STEPS[part]}")

    def _loaders_of(self, module: Any) -> dict[str, Any]:
        """Its random splits follow from the seed, so that they are the same after a restart and on every rank."""
        if id(module) not in self._loaders:
            name, found = type(module).__name__, dict[str, Any]()
            if has_own(module, "teardown"):
                warnings.warn(f"{name}.teardown is never called. Call it yourself after `fit`.", stacklevel=5)
            try:
                module.prepare_data()
                for stage, parts in (("fit", ("train", "val")), ("test", ("test",))):
                    if own := [part for part in parts if has_own(module, f"{part}_dataloader")]:
                        with seeding.seeded(seeding.derive(self._seed, "data module", len(self._loaders))):
                            module.setup(stage)
                            found |= {part: getattr(module, f"{part}_dataloader")() for part in own}
            except FlightError:
                raise
            except Exception as error:
                raise SetupError(
                    f"{name} failed to give its loaders ({type(error).__name__}: {error}). It is set up once, "
                    "before any Trainer exists, so it cannot use self.trainer there."
                ) from error
            self._loaders[id(module)] = {
                part: loader for part, loader in found.items() if loader not in (None, [])
            }
        return self._loaders[id(module)]


def _unused(part: str, cause: str) -> Any:
    warnings.warn(f"The data modules' {part}_dataloader goes unused, since {cause}.", stacklevel=5)


@torch.no_grad()
def _gives_logits(module: Any, sets: list[Any]) -> bool:
    """Whether `forward` gives one number for each class. That of an autoencoder or an encoder means something else."""
    width = None
    try:
        model = copy_module(module).cpu().eval()
        StandIn(model, training=False)
        for data in filter(len, sets):
            lend_hooks(data, model)
            for batch, _ in scored_batches(data, 1):
                inputs, labels = inputs_and_labels(transferred(model, batch, seeding.CPU))
                if labels is None or labels.ndim != 1 or labels.is_floating_point():
                    return False
                if width is None:
                    _, width = model(inputs).shape
                if (classes := int(labels.max()) + 1) >= width:
                    return classes == width > 1
    except Exception:  # it takes or gives something else
        return False
    return False


def _draws_views(data: Collated) -> bool:
    """Whether the collate function makes several of what would otherwise be one batch of inputs."""
    rows = spaced(data, 32)
    try:
        with seeding.seeded(0):
            batch, (plain, _) = data.get_batch(rows), inputs_and_labels(fetcher(data.dataset)(rows))
        views = batch[0] if isinstance(batch[0], list | tuple) else batch[:2]
        return len(views) > 1 and all(each.ndim == plain.ndim and each.is_floating_point() for each in views)
    except Exception:  # the items cannot be stacked without it, or are no tensors
        return False


def _attachable(module: Any) -> Any:
    """A shallow copy that a visit's Trainer may hold, and that would do nothing if it were set up again."""
    view = copy(module)
    vars(view).update(dict.fromkeys(("prepare_data", "setup", "teardown"), _nothing), trainer=None)
    return view


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _loaded(name: str, loader: Any, source: Any = None) -> Loaded:
    if isinstance(loader, list | tuple) and len(loader) == 1:
        loader = loader[0]
    kind = type(loader).__name__
    if not isinstance(loader, DataLoader):
        raise SetupError(f"{name} is a {kind}: give one DataLoader. A ConcatDataset can join several sets.")
    if isinstance(loader.dataset, IterableDataset) or not hasattr(loader.dataset, "__len__"):
        raise SetupError(
            f"{name} reads a {type(loader.dataset).__name__}, which has no indices or no length. flight needs both, "
            "to weigh clients and to resume exactly: give a map-style data set."
        )
    if loader.batch_sampler is None:
        raise SetupError(f"{name} has batch_size=None. Give it a batch_size or a batch_sampler.")
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise SetupError(
            f"{name} is a {kind} with an __iter__ of its own, which flight would pass by. Move that work to the "
            "collate_fn or to the module's on_after_batch_transfer."
        )
    if loader.worker_init_fn is not None and loader.num_workers:
        warnings.warn(
            "A loader's worker_init_fn is never called: flight seeds each batch itself. If it does more than "
            "seeding, do that on the data set's first __getitem__.",
            stacklevel=5,
        )
    return Loaded(name, loader, source)
