"""The vocabulary that every method is written in."""

from flight.core.callback import Aggregator, Callback, Sampler
from flight.core.local import LocalTraining
from flight.core.messages import Update
from flight.core.round import Round
from flight.core.rule import ClientRule
from flight.core.run import Plan, Run
from flight.core.visit import Visit
from flight.core.weights import Weights

__all__ = [
    "Aggregator",
    "Callback",
    "ClientRule",
    "LocalTraining",
    "Plan",
    "Round",
    "Run",
    "Sampler",
    "Update",
    "Visit",
    "Weights",
]
