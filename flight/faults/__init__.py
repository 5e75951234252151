"""Simulated faulty clients, against which robust rules are evaluated."""

from flight.errors.types import type_exports
from flight.faults.colluding import ALIE, IPM
from flight.faults.independent import Gaussian, SignFlip
from flight.faults.label_flip import LabelFlip

__all__ = ["ALIE", "IPM", "Gaussian", "LabelFlip", "SignFlip"]
type_exports(globals())
