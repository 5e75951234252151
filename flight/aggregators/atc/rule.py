"""The client's half of Assign-Then-Contrast."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from flight.aggregators.atc.contrast import contrastive_loss
from flight.aggregators.atc.needs import HasObjectives
from flight.aggregators.atc.probe import padded_alike
from flight.core import ClientRule, Visit
from flight.core.batches import in_order, transferred
from flight.core.contracts import offers
from flight.core.seeding import seeded

ORDERS = "atc"  # the stage's schedule and, in Assign, the objective and the budget
TARGETS = "atc_targets"  # the probe set, and how the positives and the negatives represent it
LOSS = "train/contrastive_loss"


class ATCRule(ClientRule):
    """Trains on the assigned objective, reports on the probe set and adds the contrastive term."""

    fastest_loop = "lean"

    def __init__(self, weight: float, temperature: float, probe_batch_size: int) -> None:
        self.weight = weight
        self.temperature = temperature
        self.probe_batch_size = probe_batch_size

    def on_receive(self, model: Any, visit: Visit) -> None:
        orders = visit.messages[ORDERS]
        visit.schedule = orders["schedule"]
        visit.local = replace(visit.local, **orders["budget"])
        if offers(model, HasObjectives):
            model.objective = orders["objective"]  # type: ignore[attr-defined]
        visit.scratch[TARGETS] = visit.rng("atc probe items")

    def adjust_gradients(self, model: Any, visit: Visit) -> None:
        if (targets := visit.messages.get(TARGETS)) is None:
            return
        if not targets:  # positives but no negatives
            visit.log(LOSS, 0.0)
            return
        generator, items = visit.scratch[TARGETS], len(targets["positive"])
        rows = torch.from_numpy(generator.choice(items, min(items, self.probe_batch_size), replace=False))

        def drawn(column: Tensor) -> Tensor:
            return column[rows].to(visit.device)

        assert visit.stepping is not None
        stepped = [p for group in visit.stepping.param_groups for p in group["params"] if p.requires_grad]
        # With draws of its own, the term leaves the task's dropout and augmentation as they are without it.
        with seeded(int(generator.integers(2**32)), visit.device), _same_buffers(model), torch.enable_grad():
            live = model.represent(*map(drawn, targets["probe"]))
            negatives = torch.stack([drawn(negative) for negative in targets["negatives"]])
            loss = contrastive_loss(live, drawn(targets["positive"]), negatives, self.temperature)
            (self.weight * loss).backward(inputs=stepped)
        visit.log(LOSS, loss)

    def on_query(self, model: Any, visit: Visit) -> Tensor:
        """Represent the probe set or, asked for a number of `inputs`, give what it is blended from."""
        query, size = visit.messages["query"], visit.local.batch_size
        if "inputs" in query:
            batches = in_order(visit.data, size, visit.device, stop=query["inputs"])
            inputs = (model.probe_inputs(transferred(model, batch, visit.device)) for batch, _ in batches)
            return torch.cat(padded_alike([part.float().cpu() for part in inputs]))
        parts = zip(*(column.split(size) for column in query["probe"]), strict=True)
        return torch.cat(
            [model.represent(*(c.to(visit.device) for c in part)).float().cpu() for part in parts]
        )


@contextmanager
def _same_buffers(model: nn.Module) -> Iterator[None]:
    """Undo what a block does to running statistics, which must describe the client's data alone."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]
    yield
    for buffer, value in saved:
        buffer.copy_(value)
