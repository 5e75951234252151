"""Monitors that score a run as it goes, and early stopping."""

from flight.errors.types import type_exports
from flight.evaluation.collapse import CollapseMonitor
from flight.evaluation.early_stopping import EarlyStopping
from flight.evaluation.knn_monitor import KNNMonitor

__all__ = ["CollapseMonitor", "EarlyStopping", "KNNMonitor"]
type_exports(globals())
