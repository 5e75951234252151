"""What a Federation was given."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning import LightningModule

from flight.core import Aggregator, Callback, ClientRule, LocalTraining, Sampler
from flight.core.hardware import Hardware
from flight.server import planning


@dataclass
class Arguments:
    """A Federation's checked arguments. `callbacks` holds all of them, the sampler and the aggregator first."""

    model: LightningModule | planning.Factory
    data: list[Any]
    scored: dict[str, list[Any]]
    aggregator: Aggregator
    sampler: Sampler
    rules: list[ClientRule]
    callbacks: list[Callback]
    clients_per_round: int
    local: LocalTraining
    evaluate_every: int
    non_finite: str
    seed: int
    output: Path | None
    workers: int
    hardware: Hardware
    precision: str | int
    cache_bytes: int
    config: Mapping[str, Any]
    loggers: list[Any]
    send_frozen: bool
    fresh_states: list[dict[str, Any]] = field(default_factory=list)  # so that a second `fit` starts clean
