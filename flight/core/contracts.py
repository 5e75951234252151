"""All that flight asks of a user's module and data set. Neither needs a base class from flight.

Facts are attributes, which `traits` reads. Abilities are protocols, which `offers` tests for.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, TypeGuard, TypeVar

import torch
from torch import Tensor, nn

from flight.errors import check_choice

Contract = TypeVar("Contract")
LOOPS = ("lightning", "lean", "graph")  # from the slowest


@dataclass(frozen=True)
class Traits:
    """What a module may say of itself, each by an attribute of the same name.

    Attributes:
        uses_labels: False marks an encoder, whose `forward` is no classifier.
        smallest_batch: The fewest examples on which a step makes sense.
        classes: The number of classes that it tells apart.
        task_name: Scores are also averaged over the clients that have the same one.
        shared_modules: Only these go to the server. Like the next two, it lists whole module paths or tensor
            names, and "" is the whole module.
        private_modules: These stay with the client and shape its predictions, as a personal head does.
        auxiliary_modules: These stay with the client and serve training alone, as a target network does.
        compiled_methods: What `local.compile` compiles, instead of the module's children. Each takes a batch of
            inputs first.
        scratch_attributes: Those that every step sets before it reads them, so that replaying it may skip them.
    """

    uses_labels: bool = True
    smallest_batch: int = 1
    classes: int | None = None
    task_name: str | None = None
    shared_modules: Sequence[str] = ("",)
    private_modules: Sequence[str] = ()
    auxiliary_modules: Sequence[str] = ()
    compiled_methods: Sequence[str] = ()
    scratch_attributes: Sequence[str] = ()


def traits(model: object) -> Traits:
    """Read them after `ClientRule.prepare`, which may change them. Of a class, only class attributes count."""
    return Traits(**{name: getattr(model, name, default) for name, default in vars(Traits()).items()})


def allows(part: object, loop: str) -> bool:
    """Whether a module, backbone, augmentation or rule has declared that loop, or a faster one, safe.

    It does so as `fastest_loop`, in its own class or on itself. A subclass does not inherit the declaration.
    """
    declared = {**vars(type(part)), **getattr(part, "__dict__", {})}.get("fastest_loop", LOOPS[0])
    check_choice(f"{type(part).__name__}.fastest_loop", declared, LOOPS)
    return LOOPS.index(declared) >= LOOPS.index(loop)


def offers(thing: object, contract: type[Contract]) -> TypeGuard[Contract]:
    """Whether it has a protocol's methods and attributes. Unlike `isinstance`, this sees submodules too."""
    methods, attributes = _members(contract)  # type: ignore[arg-type]
    return all(callable(getattr(thing, name, None)) for name in methods) and all(
        hasattr(thing, name) for name in attributes
    )


@cache
def _members(contract: type) -> tuple[list[str], list[str]]:
    methods = [name for name in vars(contract) if not name.startswith("_")]
    return methods, list(contract.__annotations__)


class Encodes(Protocol):
    def encode(self, inputs: Any) -> Tensor:
        """Features (batch, width), for kNN and the collapse monitor."""


class Projects(Protocol):
    def project(self, features: Tensor) -> Tensor:
        """What the loss sees of those features."""


class Classifies(Protocol):
    """Its `forward` gives logits, even if it has a scoring step of its own."""

    classes: int


class HasBackbone(Protocol):
    """`backbone` is the network that is saved, evaluated and exported."""

    backbone: nn.Module


class HasEncoder(Protocol):
    """`evaluated_encoder` holds that backbone and its `projector`."""

    evaluated_encoder: Any


class HasPredictor(Protocol):
    predictor: nn.Module | None


class ReceivesWeights(Protocol):
    def on_weights_received(self, first: bool) -> None:
        """Called at the start of each visit, before the rules. `first` is true in the client's first."""


class BringsRules(Protocol):
    def client_rules(self) -> Sequence[Any]:
        """The ClientRules that the module needs, which act before all others. Only client 0's module is asked."""


class BringsCallbacks(Protocol):
    def server_callbacks(self) -> Sequence[Any]:
        """The Callbacks that the module needs beside any aggregator, listed last. Only client 0's module is asked."""


class HasWidth(Protocol):
    """A backbone, whose features have the length `width`."""

    width: int


class Rebuilds(Protocol):
    """A backbone whose `architecture`, plain data, is saved with its weights."""

    architecture: dict[str, Any]


class ServesBatches(Protocol):
    def get_batch(self, indices: Tensor) -> Any:
        """A data set's whole batch at once, which spares reading and collating its items."""


class GivesTensors(Protocol):
    """If `gives_tensors` is true, a batch is a sequence of tensors, which may be cut into shorter batches."""

    gives_tensors: bool


class MovesToDevice(Protocol):
    def to(self, device: torch.device) -> Any:
        """The same data set, serving its batches from that device."""


class HasLabels(Protocol):
    """A data set whose class labels can be had without reading its examples."""

    labels: Tensor


class Fingerprinted(Protocol):
    def fingerprint(self) -> str:
        """A hash of the data set's content, by which a run knows it again."""
