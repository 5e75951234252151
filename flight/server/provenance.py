"""What a run records of how it was made."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from flight.core.describe import content_hash, describe
from flight.core.hardware import numerics
from flight.errors import SetupError
from flight.evaluation import EarlyStopping
from flight.runfolder.identity import describe_module, identity
from flight.runfolder.settings import INCIDENTAL, Composed
from flight.server import planning
from flight.server.arguments import Arguments


@dataclass
class Provenance:
    given: Arguments
    modules: planning.Modules
    device: torch.device
    precision: str
    rounds: int

    def config(self, schedule_rounds: int | None = None) -> dict[str, Any]:
        given = self.given
        config = describe(given.config if isinstance(given.config, Composed) else self._described)
        if given.local.schedule_ends and isinstance(config.get("local"), dict):
            config["local"]["schedule_rounds"] = None if schedule_rounds == self.rounds else schedule_rounds
        return {**config, "rounds": self.rounds, "seed": given.seed}

    @cached_property
    def _described(self) -> dict[str, Any]:
        given = self.given
        deciding = [callback for callback in given.callbacks[2:] if callback.affects_results]
        stops_early = any(isinstance(callback, EarlyStopping) for callback in deciding)
        model = describe_module(self.modules(0))
        if not self.modules.same:
            others = (describe_module(self.modules(client)) for client in range(1, len(given.data)))
            model["other_clients"] = content_hash(*others)
        described = {
            "model": model,
            "aggregator": given.aggregator,
            "sampler": given.sampler,
            "rules": {str(index): rule for index, rule in enumerate(given.rules)},
            "callbacks": {str(index): callback for index, callback in enumerate(deciding)},
            "clients": len(given.data),
            "clients_per_round": given.clients_per_round,
            "local": given.local,
            "precision": self.precision,
            "non_finite": given.non_finite,
            "evaluate_every": given.evaluate_every,
            "early_stopping_every": given.evaluate_every if stops_early else None,
            "workers": given.workers,
            **vars(given.hardware),
        }
        taken = {*described, "rounds", "seed", *INCIDENTAL} - {"experiment", "method"}
        if clashes := sorted(given.config.keys() & taken):
            raise SetupError(f"config has {', '.join(clashes)}, which flight records itself. Use other keys.")
        return {**described, **given.config}

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What must be equal for a run to continue."""
        return identity(self.config(), self.given.data, self.given.scored)

    def environment(self) -> dict[str, Any]:
        """What may change on the way, at the price of other rounding."""
        hardware = self.given.hardware
        kernels = {"compiled": self.given.local.compile, "deterministic": hardware.deterministic}
        return {"device": self.device.type, "threads": hardware.threads, **kernels, **numerics()}

    def agreed(self) -> dict[str, Any]:
        """What all ranks must have in common."""
        return {**self.identity, **self.environment()}
