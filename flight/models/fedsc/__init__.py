"""Federated spectral contrastive learning (Jing et al., 2024), as in the authors' code."""

from flight.models.fedsc.model import FedSC, fedsc_loss
from flight.models.fedsc.sharing import fedsc_correlation

__all__ = ["FedSC", "fedsc_correlation", "fedsc_loss"]
