"""The mathematics that flight's classes call, on plain tensors of any floating-point type."""

from flight.aggregators.atc import atc_mixing
from flight.aggregators.fednova import fednova_steps
from flight.aggregators.fedu2 import fedu2_loss, fedu2_step
from flight.aggregators.ldawa import ldawa
from flight.aggregators.robust.bulyan import bulyan
from flight.compression.quantization import quantize
from flight.compression.topk import top_k
from flight.errors.types import type_exports
from flight.evaluation.knn import knn_predict
from flight.models.fedsc import fedsc_correlation, fedsc_loss
from flight.models.fedx import fedx_loss
from flight.models.losses import (
    barlow_twins_loss,
    byol_loss,
    nt_xent_loss,
    simsiam_loss,
    spectral_loss,
    vicreg_loss,
)
from flight.models.norms import standardize_weight
from flight.models.orchestra import orchestra_centroids, orchestra_loss, sinkhorn
from flight.models.ssd import align_uniform_loss, ssd_distillation_loss, ssd_separation_loss
from flight.privacy.accounting import dp_epsilon, dp_noise_multiplier
from flight.privacy.client_dp import clip_update
from flight.rules.client_id import client_id_loss
from flight.rules.feddecorr import feddecorr_loss
from flight.rules.moon import moon_loss
from flight.samplers.clustered import clustered_by_similarity, clustered_by_size

__all__ = [
    "align_uniform_loss",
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
    "fedsc_correlation",
    "fedsc_loss",
    "fedu2_loss",
    "fedu2_step",
    "fedx_loss",
    "knn_predict",
    "ldawa",
    "moon_loss",
    "nt_xent_loss",
    "orchestra_centroids",
    "orchestra_loss",
    "quantize",
    "simsiam_loss",
    "sinkhorn",
    "spectral_loss",
    "ssd_distillation_loss",
    "ssd_separation_loss",
    "standardize_weight",
    "top_k",
    "vicreg_loss",
]
type_exports(globals())
