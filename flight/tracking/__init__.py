"""Callbacks that record a run."""

from flight.tracking.wandb import WandbTracker
from flight.tracking.weights import SaveEncoder

__all__ = ["SaveEncoder", "WandbTracker"]
