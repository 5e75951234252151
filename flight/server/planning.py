"""From what the user gave to a checked Plan."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Real
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import DataLoader, Dataset, IterableDataset

from flight.core import ClientRule, LocalTraining, Plan, Weights, seeding
from flight.core.batches import check_wrapped
from flight.core.contracts import ServesBatches, offers, traits
from flight.core.copying import add_hooks, copy_module, gradient_hooks
from flight.core.flavours import has_own, is_a
from flight.core.lineage import wake
from flight.core.loaders import Loaded
from flight.core.rule import ADDED, overrides
from flight.core.sharing import shared_names, statistics_names
from flight.core.usercode.reach import Reach
from flight.core.usercode.source import calls_on_batches
from flight.core.views import draws_once
from flight.core.weights import named_tensors
from flight.errors import SetupError, check_count
from flight.server.spelling import warn_of_stray_hooks

Factory = Callable[[int], LightningModule]


class Modules:
    """Makes each client's untrained module. The user's own object is never changed."""

    def __init__(
        self, model: LightningModule | Factory, seed: int, rules: Sequence[ClientRule], clients: int
    ) -> None:
        if isinstance(model, type) or not callable(model):
            raise SetupError(
                f"model={model!r}: give a LightningModule, or a function from a client's id to one."
            )
        self._rules, self._seed = rules, seeding.derive(seed, "initial weights")
        self._clients = clients
        self._factory = None if isinstance(model, nn.Module) else model
        self._template = self._own(model) if self._factory is None else None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "hooks": [] if self._template is None else gradient_hooks(self._template)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        add_hooks(state["_template"], state.pop("hooks"))
        vars(self).update(state)

    @property
    def same(self) -> bool:
        return self._template is not None

    def __call__(self, client: int) -> LightningModule:
        if self._factory is None:
            assert self._template is not None
            return copy_module(self._template)
        with seeding.seeded(self._seed):  # one seed for all, so that layers in common start equal
            return self._own(self._factory(client))

    def tensors(self) -> dict[str, Tensor]:
        """The starting point that the seed does not determine: that of a module built by the user."""
        return {} if self._template is None else named_tensors(self._template)

    def start_from(self, tensors: Mapping[str, Tensor]) -> bool:
        """Take another process's starting point. Tells whether it differed."""
        own = self.tensors()
        if {name: t.shape for name, t in own.items()} != {name: t.shape for name, t in tensors.items()}:
            raise SetupError(
                "The module has other tensors than the one with which this run began. Use that one."
            )
        differed = any(not torch.equal(tensor, tensors[name]) for name, tensor in own.items())
        for name, tensor in own.items():
            tensor.detach().copy_(tensors[name])
        return differed

    def _own(self, model: Any) -> LightningModule:
        name = type(model).__name__
        if not is_a(model, "LightningModule"):
            raise SetupError(f"{name} is not a LightningModule: derive it from `lightning.LightningModule`.")
        for method in ("training_step", "configure_optimizers"):
            if not has_own(model, method):
                raise SetupError(f"{name} has no {method}, so a client cannot train it. Define one.")
        if any(nn.parameter.is_lazy(tensor) for tensor in named_tensors(model).values()):
            raise SetupError(f"{name} has lazy layers. Pass one batch through it first.")
        try:
            model = copy_module(model).cpu()
        except Exception as error:
            raise SetupError(f"{name} cannot be copied for the clients: {error}") from error
        if has_own(model, "configure_model"):
            model = self._configured(model)
        model.zero_grad()
        if not model.training:  # the mode of a frozen part is kept, but not that of the whole
            model.train()
        wake(model)
        for rule in self._rules:
            rule.prepare(model)
        self._add_layers(model)
        return model

    def _configured(self, model: Any) -> Any:
        """With the layers that its `configure_model` makes. If it does anything else, that is left to each visit."""
        built = copy_module(model)
        with seeding.seeded(self._seed), suppress(Exception):  # such as for want of a Trainer
            built.configure_model()
            if named_tensors(built).keys() != named_tensors(model).keys():
                return built
        return model

    def _add_layers(self, model: Any) -> None:
        added = nn.ModuleDict()
        for rule in (rule for rule in self._rules if overrides(rule, ClientRule, "added_layers")):
            with seeding.seeded(seeding.derive(self._seed, f"{ADDED} {len(added)}")):
                added.update(rule.added_layers(model, self._clients))
        if added:
            model.add_module(ADDED, added.to(model.dtype))
            shared = traits(model).shared_modules
            if "" not in (shared := [shared] if isinstance(shared, str) else shared):
                model.shared_modules = (*shared, ADDED)


def initial_weights(model: LightningModule, local: LocalTraining) -> Weights:
    kept = statistics_names(model) if local.keep_statistics else set()
    return Weights.of(model, shared_names(model) - kept)


def check_datasets(name: str, datasets: Any, count: int | None = None) -> list[Any]:
    """A list of map-style data sets, `count` of them if that is given."""
    if isinstance(datasets, Dataset | DataLoader | Mapping | Tensor) or not hasattr(datasets, "__len__"):
        raise SetupError(
            f"{name} is a {type(datasets).__name__}: give a list with one data set for each client."
        )
    if not len(datasets) or count not in (None, len(datasets)):
        raise SetupError(f"{name} has {len(datasets)} data sets: give one for each client.")
    return [check_dataset(f"{name}[{index}]", data) for index, data in enumerate(datasets)]


def check_dataset(name: str, data: Any) -> Any:
    indexed = hasattr(data, "__getitem__") or offers(data, ServesBatches)
    if isinstance(data, DataLoader | IterableDataset) or not indexed or not hasattr(data, "__len__"):
        raise SetupError(
            f"{name} is a {type(data).__name__}: give a data set with a length and indices, or a DataLoader of one."
        )
    check_wrapped(name, data)
    return data


def check_sizes(plan: Plan) -> None:
    """Refuse clients that could take no step, which would otherwise count without having trained."""
    model, local, sizes = plan.model, plan.local, plan.sizes
    normalises = any(isinstance(layer, _BatchNorm) and layer.training for layer in model.modules())
    least = max(traits(model).smallest_batch, 2 if normalises else 1)
    why = f"{type(model).__name__} needs batches of at least {least}"
    loaders = {client: data for client, data in enumerate(plan.data) if isinstance(data, Loaded)}
    for client, loader in loaders.items():
        if loader.batch_size < least:
            gives = f"batches of {loader.batch_size}" if loader.batches else "no batch"
            raise SetupError(
                f"The loader of client {client} gives {gives}, but {why}. Check its batch_size and drop_last."
            )
        if local.compile and loader.batch_size != local.batch_size:
            raise SetupError(
                f"local.compile needs the loaders' batch size: set local.batch_size={loader.batch_size}."
            )
    if local.batch_size < least and len(loaders) < plan.clients:
        raise SetupError(f"local.batch_size={local.batch_size}, but {why}.")
    if small := [f"client {client} has {size}" for client, size in enumerate(sizes) if size < least]:
        more = f", and {len(small) - 5} more have too few" if len(small) > 5 else ""
        raise SetupError(
            f"Too few examples: {', '.join(small[:5])}{more}; {why}. "
            "Leave those clients out, or use fewer clients or more data."
        )


def warn_of_oddities(plan: Plan) -> None:
    """What is allowed, and probably not meant."""
    warn_of_stray_hooks([plan.model, *plan.rules, *plan.callbacks])
    _warn_of_dropped(
        [0 if isinstance(data, Loaded) else size for data, size in zip(plan.data, plan.sizes, strict=True)],
        plan.local,
    )
    if draws_once(getattr(plan.model, "augment", None)) and calls_on_batches(
        Reach([type(plan.model)]), "augment"
    ):
        warnings.warn(
            f"{type(plan.model).__name__} calls its `augment` itself, and torchvision's transforms draw once for all "
            "the images of a batch. Call it on each image, as in torch.stack([self.augment(x) for x in images]).",
            stacklevel=2,
        )


def _warn_of_dropped(sizes: Sequence[int], local: LocalTraining) -> None:
    length = local.batch_size
    losing = [client for client, size in enumerate(sizes) if size > length and 5 * (size % length) > size]
    # A last batch of one is dropped whatever `drop_last` says.
    if local.drop_last and (losing := [client for client in losing if sizes[client] % length > 1]):
        worst = max(losing, key=lambda client: sizes[client] % length / sizes[client])
        warnings.warn(
            f"local.drop_last discards over a fifth of the data of {len(losing)} of the {len(sizes)} clients in each "
            f"epoch: client {worst} loses {sizes[worst] % length} of its {sizes[worst]} examples at "
            f"local.batch_size={length}. Set local.drop_last=false, or use a smaller batch.",
            stacklevel=2,
        )


def cohort_size(asked: int | float | None, clients: int) -> int:
    """A count is taken as it is. A float is a fraction of the clients, and selects at least one."""
    if asked is None:
        return clients
    if isinstance(asked, Integral):
        check_count("clients_per_round", asked)
        if asked > clients:
            raise SetupError(
                f"clients_per_round={asked}, but there are {clients} clients. Use {clients} or fewer."
            )
        return int(asked)
    if not isinstance(asked, Real) or not 0 < float(asked) <= 1:
        raise SetupError(
            f"clients_per_round={asked!r}: use a whole number, or a fraction above 0 and up to 1.0."
        )
    return max(1, round(asked * clients))


def check_shared_layers(plan: Plan) -> None:
    """Modules from a factory must all share the same tensors, or some would be loaded only in part."""
    for client in range(1, plan.clients):
        model = plan.new_model(client)
        plan.initial.check_fit(named_tensors(model), f"client {client}'s module")
        if odd := sorted(initial_weights(model, plan.local).keys() ^ {*plan.initial, *plan.frozen}):
            raise SetupError(
                f"Clients 0 and {client} disagree on whether {odd[0]} is shared. Give them the same "
                "`shared_modules`, or list it in `private_modules`."
            )
