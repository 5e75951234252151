"""Layer-wise divergence-aware weight aggregation (Rehman et al., 2023)."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import torch
from torch import Tensor

from flight.aggregators.fedavg import FedAvg
from flight.aggregators.mean import RunningMean
from flight.core import Aggregator, Round, Update, Weights
from flight.errors import RunError, SetupError, check_choice, check_count, check_range
from flight.models.losses import widened

LOSS_BYTES = 4


def ldawa(
    sent: Sequence[Tensor],
    trained: Sequence[Sequence[Tensor]],
    weights: Sequence[float] | None = None,
    layerwise: bool = True,
) -> list[Tensor]:
    """Return L-DAWA's mean of the clients' tensors, each first multiplied by its cosine with the one that was sent.

    The cosines are not renormalised, so the weights shrink. Integer tensors take the maximum.

    Args:
        sent: The tensors of the global model.
        trained: One such list for each client, with its weights after training, and not their change.
        weights: The clients' shares of the mean, in any unit. By default they are equal.
        layerwise: Whether each tensor has its own cosine. If false, a client has one, over all its tensors joined.
    """
    shares = [1.0] * len(trained) if weights is None else [float(weight) for weight in weights]
    for share in shares:
        check_range("ldawa's weights", share, 0)
    if len(shares) != len(trained) or not sum(shares):
        raise SetupError("ldawa needs one client or more, and one weight for each, not all of them 0.")
    if any([new.shape for new in own] != [old.shape for old in sent] for own in trained):
        raise SetupError("ldawa needs each client's tensors in the order and the shapes of those in `sent`.")
    factors = [
        [cosine * share / sum(shares) for cosine in _cosines(sent, own, layerwise)]
        for own, share in zip(trained, shares, strict=True)
    ]
    return [
        reduce(torch.add, (widened(value) * factor for value, factor in zip(values, column, strict=True)))
        if values[0].is_floating_point()
        else torch.stack(values).amax(dim=0)
        for values, column in zip(zip(*trained, strict=True), zip(*factors, strict=True), strict=True)
    ]


class LDAWA(Aggregator):
    """L-DAWA (Rehman et al., 2023), in which a layer counts for less the further it has turned from the one sent.

    `flight.functional.ldawa` has the arithmetic.

    Args:
        weighting: What gives the clients' shares of the mean. "uniform" makes them equal, "size" takes the sampler's
            weights, and "loss" takes the softmax of minus their `train/loss`.
        layerwise: Whether each layer has its own cosine. If false, a client has one for its whole model, which the
            paper calls M-DAWA.
        warmup: The number of first rounds that use plain FedAvg.
        scale_buffers: Whether the buffers that training changes, such as BatchNorm's statistics, are scaled too.
    """

    def __init__(
        self, weighting: str = "uniform", layerwise: bool = True, warmup: int = 3, scale_buffers: bool = True
    ) -> None:
        check_choice("aggregator.weighting", weighting, ("uniform", "size", "loss"))
        check_count("aggregator.warmup", warmup, 0)
        self.weighting = weighting
        self.layerwise = layerwise
        self.warmup = warmup
        self.scale_buffers = scale_buffers

    def aggregate(self, updates: Iterator[Update], round: Round) -> Weights | None:
        if round.number <= self.warmup:
            return FedAvg().aggregate(updates, round)
        mean, least = _FadingMean(), math.inf
        for update in updates:
            share = update.weight if self.weighting == "size" else 1.0
            if (
                self.weighting == "loss"
            ):  # measured from the least so far, or the exponentials would underflow
                if (loss := _loss_of(update, round)) < least:
                    mean.fade(math.exp(loss - least))
                    least = loss
                share = math.exp(least - loss)
            mean.add(self._scaled(update, round.weights), share)
        return round.weights.step(mean.delta(), mean.buffers()) if mean.total else None

    def _scaled(self, update: Update, sent: Weights) -> Update:
        """Constants and frozen parameters are left alone, which one cosine for the whole model would shrink."""
        candidates = update.buffers if self.scale_buffers else {}
        changed = {name: value for name, value in candidates.items() if not torch.equal(value, sent[name])}
        flat = sent.flat + update.delta
        parameters = sent.layout.views(flat)
        before = [*sent.parameters.values(), *(sent[name] for name in changed)]
        cosines = iter(_cosines(before, [*parameters, *changed.values()], self.layerwise))
        for parameter in parameters:
            parameter.mul_(next(cosines))
        scaled = {
            name: t * cosine
            for (name, t), cosine in zip(changed.items(), cosines, strict=True)
            if cosine != 1
        }
        return replace(update, delta=flat.sub_(sent.flat), buffers={**update.buffers, **scaled})


class _FadingMean(RunningMean):
    def fade(self, factor: float) -> None:
        """Multiply the weights of the updates so far."""
        self.total *= factor
        for value in (self.sum, *self._buffers.values()):
            if value.is_floating_point():
                value.mul_(factor)


def _loss_of(update: Update, round: Round) -> float:
    if not math.isfinite(loss := update.metrics.get("train/loss", math.nan)):
        raise RunError(
            f"aggregator.weighting=loss, but client {update.client} has no finite train/loss in round {round.number}. "
            "Let the module log one, or use aggregator.weighting=uniform."
        )
    round.bytes_up += LOSS_BYTES
    return loss


def _cosines(sent: Sequence[Tensor], trained: Sequence[Tensor], layerwise: bool) -> list[float]:
    """One for each tensor. It is 1 for a single number, for integers, and where either side has no direction."""
    products = {
        place: _products(old, new)
        for place, (old, new) in enumerate(zip(sent, trained, strict=True))
        if new.ndim and new.is_floating_point()
    }
    if not layerwise:
        products = dict.fromkeys(products, tuple(map(sum, zip(*products.values(), strict=True))))
    cosines = [1.0] * len(sent)
    for place, (dot, old, new) in products.items():
        if 0 < old * new < math.inf:
            cosines[place] = dot / math.sqrt(old * new)
    return cosines


def _products(old: Tensor, new: Tensor) -> Sequence[float]:
    a, b = ((t.cpu() if t.is_mps else t).detach().double().reshape(-1) for t in (old, new))
    return torch.stack([a.dot(b), a.dot(a), b.dot(b)]).tolist()
