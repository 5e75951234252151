"""Whether a module can be stacked, which a step on two copies of one batch shows before any training."""

from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.optim import Optimizer

from flight.client import visiting
from flight.client.engine import Brief
from flight.client.lean_loop import stand_in_for
from flight.client.live import LiveModel
from flight.client.stacked.checks import (
    UnstackableError,
    check_parts,
    check_shared,
    checked_optimizer,
    refusal,
)
from flight.client.stacked.feeding import Apart
from flight.client.stacked.stack import Layouts, Stack, layout_of
from flight.client.stacked.step import Place, StackedStep
from flight.client.training import Training
from flight.core import Weights, seeding
from flight.core.contracts import allows
from flight.core.messages import Job
from flight.errors import SetupError


@dataclass(frozen=True)
class Findings:
    """What a rehearsal has shown.

    Attributes:
        optimizer: The module's own, as a template.
        layouts: Those in which the gradients arrive. Parameters that lie alike spare a copy in every step.
        reads_place: Whether a step reads its batch's index or its epoch, on which its clients must then agree.
    """

    optimizer: Optimizer
    layouts: Layouts
    reads_place: bool


def rehearse(live: LiveModel, brief: Brief, device: torch.device) -> Findings:
    """Rules may record what they see, so they take part only if the step fails without them."""
    check_parts(live, brief)
    errors = []
    for with_rules, reads_place in product((False, True), repeat=2):
        try:
            with seeding.seeded(0, device), torch.enable_grad():
                return _try_step(live, brief, device, reads_place, with_rules)
        except Exception as error:
            errors.append(error)
        finally:
            live.load(Weights.of(live.model, ()), {}, {})
    if isinstance(found := errors[1], UnstackableError):
        raise found
    cause = str(found).strip().partition("\n")[0].removesuffix(".")
    raise refusal(
        live.model, cause if isinstance(found, SetupError) else f"under vmap its step fails with {cause!r}"
    )


def _try_step(
    live: LiveModel, brief: Brief, device: torch.device, reads_place: bool, with_rules: bool
) -> Findings:
    visit = visiting.new_visit(Job(1, 0, Weights.of(live.model), {}, {}), brief, device)
    if with_rules:
        visiting.receive(live, visit, brief)
    training = Training(live.model, visit, brief.rules if with_rules else (), lambda: None)
    training.gradient_rules = training.loss_rules = []
    stand_in_for(training)
    optimizer, feed = checked_optimizer(live.model), Apart()
    layouts: dict[str, list[int]] = {}
    stack = Stack(live, optimizer, 2, {})
    stack.fill(slice(2), live.tensors)
    rows = stack.rows(0, 2)
    for name, tensor in rows.tensors.items():
        if tensor.requires_grad:
            tensor.register_hook(partial(_note_layout, layouts, name))
    feed.form(batch := next(feed.epoch(training, 0)))
    # A module that may be replayed has promised that its place in the visit makes no difference.
    place = Place(0, 0, [0], known=reads_place or allows(live.model, "graph"))
    step = StackedStep(stack, rows, training, brief.precision, place, [visit.recorder.batch_size])
    step([feed.stacked([batch, batch])])
    check_shared(live, "its step")
    return Findings(optimizer, layouts, reads_place)


def _note_layout(layouts: dict[str, list[int]], name: str, gradient: Tensor | None) -> None:
    if gradient is not None:
        layouts[name] = layout_of(gradient[0])
