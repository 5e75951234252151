"""Ways to shrink what a client uploads."""

from flight.compression.quantization import Quantize
from flight.compression.topk import TopK
from flight.errors.types import type_exports

__all__ = ["Quantize", "TopK"]
type_exports(globals())
