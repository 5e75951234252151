"""Simulated faulty clients, against which robust rules are evaluated."""

from flight.faults.colluding import ALIE, IPM
from flight.faults.independent import Gaussian, SignFlip
from flight.faults.label_flip import LabelFlip

__all__ = ["ALIE", "IPM", "Gaussian", "LabelFlip", "SignFlip"]
