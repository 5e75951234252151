"""Federated learning research on PyTorch Lightning.

The names below load on first use, so `flight.analysis` and the command line start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flight.errors import FlightError, Interrupted, RunError, SetupError

if TYPE_CHECKING:
    from flight.core import (
        Aggregator,
        Callback,
        ClientRule,
        LocalTraining,
        Plan,
        Round,
        Run,
        Sampler,
        Update,
        Visit,
        Weights,
    )
    from flight.core.current import current_visit
    from flight.experiment.evaluation.evaluate import evaluate_run
    from flight.experiment.evaluation.export import export_run
    from flight.experiment.evaluation.loading import load_backbone, load_model
    from flight.experiment.evaluation.predict import predict
    from flight.experiment.experiment import Experiment, build
    from flight.federation import Federation
    from flight.server.result import Result

__version__ = "0.2.0"
__all__ = [
    "Aggregator",
    "Callback",
    "ClientRule",
    "Experiment",
    "Federation",
    "FlightError",
    "Interrupted",
    "LocalTraining",
    "Plan",
    "Result",
    "Round",
    "Run",
    "RunError",
    "Sampler",
    "SetupError",
    "Update",
    "Visit",
    "Weights",
    "build",
    "current_visit",
    "evaluate_run",
    "export_run",
    "load_backbone",
    "load_model",
    "predict",
]
_HOMES = {
    "Experiment": "flight.experiment.experiment",
    "current_visit": "flight.core.current",
    "build": "flight.experiment.experiment",
    "Federation": "flight.federation",
    "Result": "flight.server.result",
    "evaluate_run": "flight.experiment.evaluation.evaluate",
    "export_run": "flight.experiment.evaluation.export",
    "load_backbone": "flight.experiment.evaluation.loading",
    "load_model": "flight.experiment.evaluation.loading",
    "predict": "flight.experiment.evaluation.predict",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'flight' has no attribute {name!r}")
    return getattr(import_module(_HOMES.get(name, "flight.core")), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
