"""Combinations that are known to void the guarantee."""

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from flight.core import Aggregator, Plan, Sampler, Update, Weights
from flight.core.sharing import scores_frozen_encoder
from flight.errors import SetupError
from flight.evaluation import EarlyStopping
from flight.samplers import Poisson

# The metrics that flight computes from the clients' data, by the start of their names.
_FROM_CLIENTS = (
    "val/",
    "train/",
    "client/",
    "task/",
    "update",
    "global/",
    "site/",
    "features/",
    "projection/",
    "clock/",
    "conditions/late",
    "sampling/",
    "privacy/clipped",
)


def keeps_privacy(part: object) -> bool | None:
    """What a callback or a rule promises, or None if it says nothing.

    flight's own parts keep privacy unless they say otherwise. A user's class inherits a denial, but no promise.
    """
    kind, declared = type(part), getattr(part, "keeps_privacy", None)
    if declared is False or "keeps_privacy" in {**vars(kind), **vars(part)}:
        return declared
    # An early stopper is as private as the metric that it watches.
    return True if kind.__module__.startswith("flight.") and kind is not EarlyStopping else None


def check_plan(plan: Plan) -> None:
    for part in (*plan.callbacks, *plan.rules):
        name = type(part).__name__
        if isinstance(part, Sampler) and type(part) is not Poisson:
            raise SetupError(
                f"Privacy is accounted for clients that are drawn independently, which {name} does not promise. "
                "Use sampler=poisson, or in Python sampler=Poisson()."
            )
        if isinstance(part, Aggregator) and not keeps_privacy(part):
            raise SetupError(
                f"Under privacy an aggregator may use nothing but the noisy mean, which {name} does not promise. "
                "Use fedavg, fedprox, fedavgm, fedadam, fedyogi or fedadagrad. "
                "If your own class does no more, give it `keeps_privacy = True`."
            )
        if isinstance(part, EarlyStopping) and part.monitor.startswith(_FROM_CLIENTS):
            raise SetupError(
                f"Early stopping on {part.monitor} would let the clients' data choose the last round, which voids "
                "the privacy guarantee. Unset early_stopping.patience, and fix `rounds` beforehand."
            )
        if keeps_privacy(part) is False:
            raise SetupError(
                f"{name} lets one client's data shape other clients' updates, which voids the privacy guarantee. "
                "Leave out either it or privacy. If it is a fault, choose one that acts alone, such as sign_flip."
            )
    _check_model(plan)


def _check_model(plan: Plan) -> None:
    for path, layer in plan.model.named_modules():
        names = (name for name, _ in layer.named_buffers(prefix=path))
        if isinstance(layer, _BatchNorm) and layer.training and any(name in plan.initial for name in names):
            raise SetupError(
                f"The running statistics of the BatchNorm layer {path} would reach the server without clipping or "
                "noise. Use GroupNorm, or keep them with the clients: local.keep_statistics=true or personal=fedbn."
            )
    if scores_frozen_encoder(plan.model):
        raise SetupError(
            "The encoder that is aggregated is not trained by gradient, so privacy's clipping and noise would miss "
            "it. Use update.aggregate_encoder=online."
        )


def check_buffers(update: Update, sent: Weights) -> None:
    for name, value in sent.buffers.items():
        if not torch.equal(update.buffers[name].nan_to_num(), value.nan_to_num()):
            raise SetupError(
                f"Client {update.client} changed the shared buffer {name}, which privacy's clipping and noise do not "
                "cover. List it in the module's `private_modules` or `auxiliary_modules`, or leave it unchanged."
            )
