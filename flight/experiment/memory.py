"""About how much memory a run needs at its peak, from its model and two tiny training steps."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flight.aggregators.robust.base import RobustAggregator
from flight.client.stand_in import StandIn
from flight.core import Plan, seeding
from flight.core.batches import fetcher, transferred
from flight.core.codec import tensors_in
from flight.core.recorder import Recorder
from flight.core.weights import named_tensors
from flight.data import ImageSet
from flight.evaluation.features import BATCH
from flight.runfolder.disk import bytes_per_client

PROCESS = 900 * 10**6  # Python with torch, Lightning and their kernels
# What is measured beside the tensors that are counted: gradients in flight, kernels' workspace, the allocator's gaps.
TRAINING_SLACK, SCORING_SLACK = 1.3, 1.5
_TRIAL = 2  # examples in the smaller trial step


@dataclass(frozen=True)
class Memory:
    """Bytes, over all workers. `training` and `scoring` are those of one batch, and are not needed at once."""

    processes: int
    images: int
    weights: int
    training: int
    scoring: int
    batch: int

    @property
    def activations(self) -> int:
        return max(self.training, self.scoring)

    @property
    def peak(self) -> int:
        return self.processes + self.images + self.weights + self.activations


def estimate_memory(plan: Plan, workers: int, cache_bytes: int) -> Memory:
    batch = min(plan.local.batch_size, max(plan.sizes))
    together = min(plan.local.stack or plan.local.lanes or 1, plan.clients_per_round)
    (small, _), (large, widest) = (_trial(plan, size) for size in (_TRIAL, 2 * _TRIAL))
    kept = small + (large - small) * (batch - _TRIAL) / _TRIAL
    pixels = {
        id(data._pixels): data._pixels.tensor.nbytes for data in plan.data if isinstance(data, ImageSet)
    }
    return Memory(
        processes=workers * PROCESS,
        images=sum(pixels.values()),
        weights=_weights(plan, workers, together, cache_bytes),
        training=int(workers * together * TRAINING_SLACK * kept),
        scoring=int(workers * SCORING_SLACK * widest / (2 * _TRIAL) * min(BATCH, sum(plan.sizes))),
        batch=batch,
    )


def _weights(plan: Plan, workers: int, together: int, cache_bytes: int) -> int:
    tensors = named_tensors(plan.model).values()
    module, trained = sum(t.nbytes for t in tensors), sum(t.nbytes for t in tensors if t.requires_grad)
    sent, state = plan.initial.nbytes, bytes_per_client(plan)
    # The user's module, its template and the plan's; the first, present, mean and checkpointed weights.
    server = 3 * module + 4 * sent
    server += plan.clients_per_round * sent * isinstance(plan.aggregator, RobustAggregator)
    # The cache, and the state that is on its way to the disk.
    server += min(cache_bytes, plan.clients * state) + state
    # A module and its fresh copy; gradients, the optimiser's state and the delta; the state that comes and goes.
    visit = 2 * module + 3 * trained + 2 * state
    return server + workers * together * visit


def _trial(plan: Plan, size: int) -> tuple[int, int]:
    """The bytes that a step on `size` examples keeps for its backward pass, and the most that one layer handles."""
    model: Any = plan.new_model(0)
    own = {tensor.untyped_storage().data_ptr() for tensor in named_tensors(model).values()}
    kept: dict[int, Tensor] = {}
    widest = 0

    def keep(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and (place := tensor.untyped_storage().data_ptr()) not in own:
            kept[place] = tensor.detach()
        return tensor.detach()

    def weigh(_: nn.Module, inputs: Any, outputs: Any) -> None:
        nonlocal widest
        widest = max(widest, sum(tensor.nbytes for tensor in tensors_in([inputs, outputs])))

    for layer in model.modules():
        layer.register_forward_hook(weigh)
    StandIn(model, training=True)
    vars(model)["log"] = Recorder().log
    data = plan.data[0]
    # A user's step may need more of a Trainer. What it has computed until then counts.
    with (
        seeding.seeded(0),
        suppress(Exception),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept),
    ):
        model.training_step(transferred(model, fetcher(data)(torch.arange(size) % len(data)), seeding.CPU), 0)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values()), widest
