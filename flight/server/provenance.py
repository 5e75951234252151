"""What a run records of how it was made."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from lightning import LightningModule

from flight.core import Callback, ClientRule
from flight.core.batches import draws_at_random
from flight.core.callback import decides
from flight.core.describe import content_hash, describe, outline
from flight.core.hardware import numerics
from flight.core.loaders import Collated
from flight.errors import SetupError
from flight.evaluation import EarlyStopping
from flight.runfolder import sources
from flight.runfolder.identity import describe_module, fingerprints, identity, outline_module
from flight.runfolder.settings import INCIDENTAL, Composed, flatten
from flight.runfolder.states import Owners, owners_of
from flight.server import planning
from flight.server.arguments import Arguments

# A run may itself change an object that it was given, such as a list that a callback fills. That is no new setting.
# For each folder, this has such objects' descriptions at the end of the last `fit`, and as the run began.
_drifted: dict[Path, dict[Any, tuple[Any, Any]]] = {}


@dataclass
class Provenance:
    given: Arguments
    supplied: Sequence[Sequence[ClientRule]]  # by each callback
    modules: planning.Modules
    device: torch.device
    precision: str
    rounds: int

    def config(self, schedule_rounds: int | None = None) -> dict[str, Any]:
        return self._completed(describe(self._settings), schedule_rounds)

    def _completed(self, config: dict[str, Any], schedule_rounds: int | None = None) -> dict[str, Any]:
        if (self.given.local.schedule_ends or self.given.local.count) and isinstance(
            config.get("local"), dict
        ):
            config["local"]["schedule_rounds"] = None if schedule_rounds == self.rounds else schedule_rounds
        return {**config, "rounds": self.rounds, "seed": self.given.seed}

    @cached_property
    def deciding(self) -> list[Callback]:
        """The callbacks that affect results, the sampler and the aggregator first."""
        pairs = list(zip(self.given.callbacks, self.supplied, strict=True))[2:]
        return [
            *self.given.callbacks[:2],
            *(callback for callback, rules in pairs if decides(callback, rules)),
        ]

    @cached_property
    def _settings(self) -> dict[str, Any]:
        if isinstance(self.given.config, Composed):
            return self.given.config
        settings = {key: value for key, value in self._at_start.items() if isinstance(key, str)}
        return settings | {"model": self._with_other_clients(settings["model"], describe_module)}

    @property
    def owners(self) -> Owners:
        return {key[0]: value for key, value in self._at_start.items() if isinstance(key, tuple)}

    @cached_property
    def _at_start(self) -> dict[Any, Any]:
        parts, folder = self._parts(), self.given.output
        for key, (end, start) in _drifted.get(folder.resolve(), {}).items() if folder else ():
            if parts.get(key) == end:
                parts[key] = start
        return parts

    def _parts(self) -> dict[Any, Any]:
        """The objects' descriptions as they are now, and under (name,) the hash of each state's owner."""
        owners: dict[Any, Any] = {(name,): value for name, value in owners_of(self.given.callbacks).items()}
        if isinstance(self.given.config, Composed):
            return owners
        return describe(self._described(describe_module(self.modules(0)), self.deciding[2:])) | owners

    def forget_drift(self) -> None:
        """A new run begins in the folder."""
        assert self.given.output is not None
        _drifted.pop(self.given.output.resolve(), None)

    def note_drift(self) -> None:
        assert self.given.output is not None
        start, end = self._at_start, self._parts()
        changed = {key: (end[key], start[key]) for key in start.keys() & end.keys() if end[key] != start[key]}
        _drifted[self.given.output.resolve()] = changed

    def _with_other_clients(self, model: dict[str, Any], tell: Callable[[Any], Any]) -> dict[str, Any]:
        if self.modules.same:
            return model
        others = (tell(self.modules(client)) for client in range(1, len(self.given.data)))
        return {**model, "other_clients": content_hash(*others)}

    def _described(self, model: dict[str, Any], deciding: Sequence[Callback]) -> dict[str, Any]:
        given = self.given
        stops_early = any(isinstance(callback, EarlyStopping) for callback in deciding)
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
            **({} if given.send_frozen else {"send_frozen": False}),  # else the key is free for `config`
        }
        taken = {*described, "rounds", "seed", *INCIDENTAL} - {"experiment", "method"}
        if clashes := sorted(given.config.keys() & taken):
            raise SetupError(f"config has {', '.join(clashes)}, which flight records itself. Use other keys.")
        return {**described, **given.config}

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        return fingerprints(self.given.data, self.given.scored)

    @cached_property
    def identity(self) -> dict[str, Any]:
        """What must be equal for a run to continue."""
        return identity(self.config(), self._fingerprints)

    def identity_in_outline(self) -> dict[str, Any]:
        """The same as version 0.1.0 recorded it, which did not look at the rules that a callback supplies."""
        given, settings = self.given, self.given.config
        if not isinstance(settings, Composed):
            model = self._with_other_clients(outline_module(self.modules(0)), outline_module)
            settings = self._described(model, [each for each in given.callbacks[2:] if decides(each, ())])
        return identity(self._completed(outline(settings)), self._fingerprints)

    def code(self, model: LightningModule) -> dict[str, Any]:
        """The record of the user's own code, given client 0's module."""
        given, deciding = self.given, [*self.deciding, *self.given.rules, model, self.given.local]
        for callback, rules in zip(given.callbacks, self.supplied, strict=True):
            deciding += rules if any(callback is each for each in self.deciding) else ()
        # A function that makes modules leads to the classes of all clients. One data set stands for its class.
        deciding += [] if self.modules.same else [given.model]
        data = {type(each): each for sets in (*given.scored.values(), given.data) for each in sets}
        deciding += _targets(given.config)
        return sources.record(deciding, data.values(), [*given.callbacks, *self.supplied])

    def environment(self) -> dict[str, Any]:
        """What may change on the way, at the price of other rounding."""
        hardware = self.given.hardware
        kernels = {"compiled": self.given.local.compile, "deterministic": hardware.deterministic}
        if self._seeds_batches:
            kernels["local.loader_workers is set for data with random transforms"] = True
        return {"device": self.device.type, "threads": hardware.threads, **kernels, **numerics()}

    @cached_property
    def _seeds_batches(self) -> bool:
        """Whether `loader_workers` moves any data set's draws out of the stream that it shares with dropout."""
        plain = (data for data in self.given.data if not isinstance(data, Collated))
        return self.given.local.loader_workers is not None and any(map(draws_at_random, plain))

    def agreed(self) -> dict[str, Any]:
        """What all ranks must have in common."""
        return {**self.identity, **self.environment()}


def _targets(config: Mapping[str, Any]) -> Iterator[Any]:
    """The classes and functions that config files name."""
    for key, path in flatten(config).items() if isinstance(config, Composed) else ():
        if key.endswith("._target_"):
            with suppress(ImportError, AttributeError, ValueError):  # of a section that is not built
                yield resolve_name(path)
