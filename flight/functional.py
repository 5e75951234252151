"""The mathematics that flight's classes call, on plain tensors of any floating-point type."""

from flight.aggregators.atc import atc_mixing
from flight.aggregators.fednova import fednova_steps
from flight.aggregators.ldawa import ldawa
from flight.aggregators.robust.bulyan import bulyan
from flight.compression.quantization import quantize
from flight.compression.topk import top_k
from flight.errors.types import type_exports
from flight.evaluation.knn import knn_predict
from flight.models.losses import (
    barlow_twins_loss,
    byol_loss,
    nt_xent_loss,
    simsiam_loss,
    spectral_loss,
    vicreg_loss,
)
from flight.models.norms import standardize_weight
from flight.privacy.accounting import dp_epsilon, dp_noise_multiplier
from flight.privacy.client_dp import clip_update
from flight.rules.client_id import client_id_loss
from flight.rules.feddecorr import feddecorr_loss
from flight.rules.moon import moon_loss
from flight.samplers.clustered import clustered_by_similarity, clustered_by_size

__all__ = [
    "atc_mixing",
    "barlow_twins_loss",
    "bulyan",
    "byol_loss",
    "client_id_loss",
    "clip_update",
    "clustered_by_similarity",
    "clustered_by_size",
    "dp_epsilon",
    "dp_noise_multiplier",
    "feddecorr_loss",
    "fednova_steps",
    "knn_predict",
    "ldawa",
    "moon_loss",
    "nt_xent_loss",
    "quantize",
    "simsiam_loss",
    "spectral_loss",
    "standardize_weight",
    "top_k",
    "vicreg_loss",
]
type_exports(globals())
