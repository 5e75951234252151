"""What comes before and after a visit's training, under every engine."""

from typing import Any

import torch

from flight.client.engine import Brief
from flight.client.live import LiveModel
from flight.client.training import Training
from flight.core import ClientRule, Update, Visit, seeding
from flight.core.batches import place
from flight.core.codec import copy_to, map_tensors, tensors_in
from flight.core.finite import all_finite, stayed_finite
from flight.core.messages import Job
from flight.core.rule import overrides
from flight.core.visit import EXTRA, OPTIMIZER, PRIVATE


def new_visit(job: Job, brief: Brief, device: torch.device, placed: bool = True) -> Visit:
    data = None if job.client is None else brief.data[job.client]
    return Visit(
        client=job.client,
        round=job.round,
        seed=brief.seed,
        data=place(data, device) if placed else data,
        weights=job.weights.to(device),
        state=_received(job.state, device),
        messages=map_tensors(job.messages, lambda tensor: tensor.to(device)),
        local=brief.local,
        schedule=(job.round - 1, brief.schedule_rounds),
        device=device,
        readers=brief.readers,
    )


def load(live: LiveModel, visit: Visit, seeded: bool = True) -> None:
    """Make the module this client's."""
    live.load(visit.weights, visit.state.get(PRIVATE, {}), visit.state.get(EXTRA, {}))
    if seeded or live.snapshot.generators:
        seed = seeding.derive(visit.seed, "receive", visit.round, visit.client or 0)
        seeding.seed_globals(seed, visit.device)
        live.snapshot.reseed(seed)


def receive(live: LiveModel, visit: Visit, brief: Brief) -> None:
    """Load the module for training, and let it and the rules take in the weights."""
    # Training seeds the global generators again, so only what may run before it needs them seeded.
    hooked = live.greets or any(overrides(rule, ClientRule, "on_receive") for rule in brief.rules)
    load(live, visit, seeded=hooked or brief.local.loop == "lightning")
    with torch.no_grad():
        if live.greets:
            live.model.on_weights_received(PRIVATE not in visit.state)  # type: ignore[operator]
        for rule in brief.rules:
            rule.on_receive(live.model, visit)


def send(live: LiveModel, training: Training, brief: Brief) -> Update:
    """The trained module's update."""
    visit = training.visit
    training.finish()
    if visit.local.count:
        live.thawing.note(visit.round)
    with torch.no_grad():
        for rule in brief.rules:
            rule.on_send(live.model, visit)
    delta, buffers, private = live.read(visit.weights)
    visit.state.pop(PRIVATE, None)
    if extra := live.extra_state():
        visit.state[EXTRA] = extra
    finite = all_finite(tensors_in([visit.state, visit.replies])) and stayed_finite(private, live.fresh)
    state = copy_to(visit.state)
    if private or live.greets:
        state[PRIVATE] = private
    assert visit.client is not None
    return Update(
        visit.client,
        delta,
        buffers,
        len(visit.data),
        training.examples,
        training.metrics(),
        state,
        finite_state=finite,
        replies=copy_to(visit.replies) if visit.replies else {},
        steps=len(visit.rates),
        round=visit.round,
    )


def _received(state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """A copy for rules to change. The module takes its private tensors itself, and an optimiser places its own
    state: a step counter on the GPU would make every step wait."""
    places = {key: seeding.CPU if key == OPTIMIZER else device for key in state}
    return {key: value if key == PRIVATE else copy_to(value, places[key]) for key, value in state.items()}
