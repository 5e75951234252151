"""The models with which a run ended, set apart from all that can change afterwards."""

import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lightning import LightningModule
from torch import nn

from flight.core import Run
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
        has_extra = any(overrides(layer, nn.Module, "get_extra_state") for layer in plan.model.modules())
        self._alike = not has_extra and named_tensors(plan.model).keys() <= {*self._common, *plan.frozen}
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
