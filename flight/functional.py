"""The mathematics that flight's classes call, on plain tensors of any floating-point type."""

from flight.aggregators.atc import atc_mixing
from flight.aggregators.fednova import fednova_steps
from flight.aggregators.robust.bulyan import bulyan
from flight.compression.quantization import quantize
from flight.compression.topk import top_k
from flight.errors.types import type_exports
from flight.evaluation.knn import knn_predict
from flight.models.losses import byol_loss, nt_xent_loss, simsiam_loss
from flight.privacy.accounting import dp_epsilon, dp_noise_multiplier
from flight.privacy.client_dp import clip_update
from flight.rules.moon import moon_loss
from flight.samplers.clustered import clustered_by_similarity, clustered_by_size

__all__ = [
    "atc_mixing",
    "bulyan",
    "byol_loss",
    "clip_update",
    "clustered_by_similarity",
    "clustered_by_size",
    "dp_epsilon",
    "dp_noise_multiplier",
    "fednova_steps",
    "knn_predict",
    "moon_loss",
    "nt_xent_loss",
    "quantize",
    "simsiam_loss",
    "top_k",
]
type_exports(globals())
