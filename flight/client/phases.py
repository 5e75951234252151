"""A visit's training under its rules' `run_training`, and the further phases that they ask for."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch

from flight.client.engine import Brief
from flight.client.lean_loop import train_lean
from flight.client.live import ATTACHED, LiveModel
from flight.client.trainer_loop import train_with_trainer
from flight.client.training import Training
from flight.core import ClientRule, Visit, seeding
from flight.core.batches import TRANSFERS
from flight.core.recorder import Recorder
from flight.core.rule import overrides
from flight.errors import SetupError


@dataclass
class Phases:
    live: LiveModel
    brief: Brief
    check: Callable[[], None]

    def run(self, visit: Visit) -> Training:
        """The visit's own training. The first rule's `run_training` encloses the next one's."""
        rules, trainings = self.brief.rules, list[Training]()

        def own() -> None:
            for earlier in trainings[-1:]:
                earlier.finish()
            again = f" again {len(trainings)}" if trainings else ""
            trainings.append(Training(self.live.model, visit, rules, self.check, again))
            self._train(trainings[-1])

        train: Callable[[], None] = own
        enclosing = [rule for rule in rules if overrides(rule, ClientRule, "run_training")]
        for rule in reversed(enclosing):
            train = partial(rule.run_training, self.live.model, visit, train)
        visit.phases = self.further
        with torch.enable_grad():
            train()
        visit.phases = None
        if not trainings:
            raise SetupError(f"{type(enclosing[-1]).__name__}.run_training must call `train`, and did not.")
        trainings[-1].examples = sum(training.examples for training in trainings)
        return trainings[-1]

    def further(
        self, visit: Visit, purpose: str, epochs: int | None, rules: Sequence[ClientRule], scheduled: bool
    ) -> dict[str, float]:
        """`Visit.train`."""
        local = replace(visit.local, keep_optimizer=False)
        local = local if epochs is None else replace(local, epochs=epochs, steps=None)
        local = local if scheduled else replace(local, schedule="constant", warmup=0.0, decay=1.0, count=None)
        fresh = {"recorder": Recorder(), "optimizers": {}, "_trained": {}, "rates": [], "limit": None}
        phase = replace(visit, local=local, state=dict(visit.state), phases=None, **fresh)  # type: ignore[arg-type]
        training = Training(self.live.model, phase, rules, self.check, f" {purpose}")
        with self._apart(visit.device), torch.enable_grad():
            self._train(training)
        training.finish()
        return training.metrics()

    def _train(self, training: Training) -> None:
        train = train_with_trainer if training.local.loop == "lightning" else train_lean
        train(training, self.brief.precision)

    @contextmanager
    def _apart(self, device: torch.device) -> Iterator[None]:
        """In training mode, and so that what follows finds modes, gradients and generators as they were."""
        model = self.live.model
        layers, parameters = list(model.modules()), list(model.parameters())
        modes, gradients = [layer.training for layer in layers], [each.grad for each in parameters]
        attached = {name: vars(model).pop(name) for name in ATTACHED if name in vars(model)}
        generators = seeding.get_states(device)
        vars(model).update({name: attached[name] for name in TRANSFERS if name in attached}, _trainer=None)
        self.live.set_modes()
        model.zero_grad()
        try:
            yield
        finally:
            for name in ATTACHED:
                vars(model).pop(name, None)
            vars(model).update(attached)
            seeding.set_states(generators, device)
            for layer, mode in zip(layers, modes, strict=True):
                layer.training = mode
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient
