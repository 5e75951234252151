"""Federated learning research on PyTorch Lightning.

    import flight
    result = flight.build(["experiment=quickstart"]).fit()

To run an experiment:
    build           Return the experiment that `flight train` would run with the same words.
    Experiment      One run as the command line describes it, which `fit` trains.
    Federation      A federated experiment that you put together from a module and each client's data.
    LocalTraining   How a client trains in one visit.
    Result          What a run leaves: its metrics, its models and its folder.
    current_visit   Tell a module for which client and round it is being trained or scored.

To use a stored run:
    evaluate_run    Score a run's encoder by kNN, a linear probe or fine-tuning.
    predict         Apply a run's model to new images.
    load_model      Load a run's whole module.
    load_backbone   Load a run's backbone, which maps images to features.
    export_run      Write a run's backbone and classifier as files that load without flight.

To write a method, subclass:
    Aggregator      Turns the updates of a round into the next global weights.
    Sampler         Chooses the clients of each round.
    ClientRule      Changes how a client trains, whatever its module.
    Callback        Runs on the server, to watch a run or to steer it.

Their hooks are given:
    Plan            The facts about a run that never change.
    Run             The server's state.
    Round           One round, as a callback sees it.
    Visit           One client's turn in one round, as a client rule sees it.
    Update          What a client sends back after a visit.
    Weights         The tensors that the server shares with clients.

Errors:
    FlightError     The base of the next two.
    SetupError      A setting or an input is wrong.
    RunError        A run that had started cannot go on.
    Interrupted     A signal has stopped the run. It carries the partial result.

Packages to import from, as in `from flight.aggregators import FedAvg`:
    aggregators     FedAvg, server optimisers, corrections for drift, robust rules and ATC.
    samplers        Uniform, Poisson, multinomial and clustered sampling.
    rules           FedEMA, FedU, MOON, personalisation and other client rules.
    models          Backbones, and supervised and self-supervised models for images.
    text            Models and data sets for text.
    data            Images, their partition among clients, and augmentation.
    evaluation      Monitors, early stopping, the linear probe and fine-tuning.
    faults          Simulated faulty clients.
    conditions      Clients that drop out or run late.
    compression     Smaller uploads.
    privacy         Differential privacy for whole clients.
    tracking        Weights & Biases, and saved weights.
    analysis        Tables, curves and pandas frames from runs.
    functional      The methods' mathematics as plain functions.
    errors          The errors above, and checks for your own arguments.

The names load on first use, so `import flight` does not import torch. `help(flight.Federation)` and the like explain
each argument.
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
