"""The models with which a run ended, set apart from all that can change afterwards."""

import tempfile
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lightning import LightningModule
from torch import nn

from flight.core import Plan, Run, Weights
from flight.core.codec import copy_to
from flight.core.rule import overrides
from flight.core.run import loaded
from flight.core.weights import named_tensors
from flight.errors import RunError
from flight.server.shelf import Shelf

_wanted = ContextVar("models wanted", default=True)


@contextmanager
def models_unwanted() -> Iterator[None]:
    """For a caller that drops the `Result`, so that nothing is copied for it."""
    token = _wanted.set(False)
    try:
        yield
    finally:
        _wanted.reset(token)


def models_wanted() -> bool:
    return _wanted.get()


class FinalModels:
    """It asks nothing later of the aggregator, the client store, the run folder or a function that makes modules.

    The global weights stay in memory, and whatever differs between clients goes on a shelf.
    """

    def __init__(self, run: Run) -> None:
        self._shelf, self._missing = Shelf(), "" if _wanted.get() else "This run's models were not kept."
        try:
            if not self._missing:
                self._keep(run)
        except OSError as error:
            self._shelf.close()
            saved = f"The final weights are in {run.folder}. " if run.folder else ""
            self._missing = (
                f"The result cannot keep its clients' models in {tempfile.gettempdir()} ({error.strerror}). "
                f"{saved}Set TMPDIR to a folder with room, and call `fit` again."
            )
            warnings.warn(self._missing, stacklevel=2)

    def _keep(self, run: Run) -> None:
        plan = run.plan
        apart = plan.aggregator.per_client or plan.personalized
        self._global = run.evaluated_model() if plan.has_global else None
        self._common = {} if apart else copy_to(dict(run.evaluated_weights(None)), "cpu")
        self._untrained = plan.new_model if plan.same_model else None  # which copies flight's own module
        self._alike = _have_nothing_else(plan, self._common)
        for client in range(plan.clients):
            if not plan.same_model:
                self._shelf.put(client, run.evaluated_model(client))
            elif not self._alike:
                tensors, extra = run.evaluated_state(client)
                own = {name: tensor for name, tensor in tensors.items() if name not in self._common}
                self._shelf.put(client, [copy_to(own, "cpu"), extra])

    @property
    def model(self) -> LightningModule | None:
        if "_global" not in vars(self):
            raise RunError(self._missing)
        return self._global

    def client_model(self, client: int) -> LightningModule:
        if self._missing:
            raise RunError(self._missing)
        if self._untrained is None:
            return self._shelf.get(client)
        if self._alike:
            return loaded(self._untrained(client), self._common, {})
        own, extra = self._shelf.get(client)
        return loaded(self._untrained(client), {**own, **self._common}, extra)


class InterruptedModels:
    """The global model after the last completed round. The clients' own state may be of the next, so it is not used."""

    def __init__(self, run: Run, weights: Weights | None) -> None:
        plan, self._untrained = run.plan, run.plan.new_model
        self._common = {} if weights is None else copy_to(dict(weights), "cpu")
        self.model = None if weights is None else loaded(plan.new_model(0), self._common, {})
        self._alike = plan.same_model and not plan.personal and _have_nothing_else(plan, self._common)
        self._remedy = (
            f"Federation.fit(rounds={max(len(run.rows) - 1, 0)}) reads them from {run.folder}, and trains nothing."
            if run.folder
            else "Give the Federation an `output`, which keeps them after every round."
        )

    def client_model(self, client: int) -> LightningModule:
        if not self._alike:
            raise RunError(f"The result of an interrupted run lacks the clients' own models. {self._remedy}")
        return loaded(self._untrained(client), self._common, {})


def _have_nothing_else(plan: Plan, common: Collection[str]) -> bool:
    """Whether the clients' models consist of the common tensors alone."""
    has_extra = any(overrides(layer, nn.Module, "get_extra_state") for layer in plan.model.modules())
    return not has_extra and named_tensors(plan.model).keys() <= {*common, *plan.frozen}
