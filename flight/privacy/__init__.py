"""Differential privacy for whole clients."""

from flight.errors.types import type_exports
from flight.privacy.client_dp import ClientDP

__all__ = ["ClientDP"]
type_exports(globals())
