"""Getting clients into a stack's rows and their updates out: all at once, or one by one through the module."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from flight.client import visiting
from flight.client.engine import Brief, blamed
from flight.client.lean_loop import stand_in_for
from flight.client.live import LiveModel
from flight.client.stacked.checks import check_shared, check_unhooked, checked_optimizer, refuse, settings_of
from flight.client.stacked.stack import Stack
from flight.client.training import Training
from flight.core import ClientRule, Update, Visit
from flight.core.flavours import has_own
from flight.core.messages import Job
from flight.core.rule import overrides

_MODULE_HOOKS = ("on_fit_start", "on_train_start", "on_train_end", "on_fit_end")


@dataclass
class Member:
    """A client in a stack, with the rates of its optimiser's groups before the schedule."""

    job: Job
    training: Training
    rates: list[float]


def are_alike(jobs: list[Job], live: LiveModel, brief: Brief, reads_visit: bool) -> bool:
    """Whether the clients are sent the same whole module, keep nothing, and have no hook to call."""
    hooked = any(
        overrides(rule, ClientRule, hook) for rule in brief.rules for hook in ("on_receive", "on_send")
    )
    hooked |= live.greets or any(has_own(live.model, hook) for hook in _MODULE_HOOKS)
    plain = all(job.weights is jobs[0].weights and not job.state for job in jobs) and not reads_visit
    return (
        plain and not hooked and not brief.local.keep_optimizer and len(jobs[0].weights) == len(live.tensors)
    )


def enter_all(stack: Stack, live: LiveModel, jobs: list[Job], trainings: list[Training]) -> list[Member]:
    """Clients whose visits have the same length would build the same optimiser, so one does it for them."""
    live.load(trainings[0].visit.weights, {}, {})
    stack.fill(slice(len(jobs)), live.tensors)
    lengths = {len(training): training for training in trainings}
    rates = {length: _rates(_optimizer(stack, training)) for length, training in lengths.items()}
    return [Member(job, own, rates[len(own)]) for job, own in zip(jobs, trainings, strict=True)]


def leave_all(stack: Stack, members: list[Member]) -> list[Update]:
    sent, count = members[0].training.visit.weights, len(members)
    deltas = stack.deltas(count, sent.parameters, sent.flat)
    layout = torch.contiguous_format
    buffers = {name: stack.tensors[name][:count].clone(memory_format=layout) for name in sent.buffers}
    norms = torch.linalg.vector_norm(deltas, dim=1)
    for values in buffers.values():  # so that the norm is finite only if all is
        norms += 0 * values.reshape(count, -1).sum(dim=1)
    updates = []
    for row, (member, delta, norm) in enumerate(zip(members, deltas, norms.tolist(), strict=True)):
        training, own = member.training, {name: values[row] for name, values in buffers.items()}
        facts = (len(training.visit.data), training.examples, training.metrics())
        update = Update(
            member.job.client or 0, delta, own, *facts, steps=training.steps, round=member.job.round
        )
        update.norm = norm if math.isfinite(norm) else None
        updates.append(update)
    return updates


def enter(
    stack: Stack, row: int, live: LiveModel, job: Job, visit: Visit, brief: Brief, check: Any
) -> Member:
    model = live.model
    with blamed(job):
        visiting.receive(live, visit, brief)
        training = Training(model, visit, brief.rules, check)
        check_shared(live, "a hook or a rule")
        optimizer = _optimizer(stack, training)
        member = Member(job, training, _rates(optimizer))
        training.start([optimizer], [])
        visit.optimizers[id(optimizer)], before = optimizer, (settings_of(optimizer), _rates(optimizer))
        model.on_fit_start()
        model.on_train_start()
        check_shared(live, "a hook or a rule")
        check_unhooked(model, optimizer)
        if (settings_of(optimizer), _rates(optimizer)) != before:
            refuse(model, "a hook changes its optimiser (local.schedule works)")
        stack.fill(row, live.tensors)
        stack.fill_buffers(row, visit.buffers)
        for column, (name, moments) in enumerate(stack.moments.items()):
            for key, value in optimizer.state.get(live.tensors[name], {}).items():
                if key == "step":
                    stack.counts[row, column] = int(value)
                else:
                    moments[key][row].copy_(value)
    return member


def leave(stack: Stack, row: int, live: LiveModel, member: Member, brief: Brief) -> Update:
    training, visit = member.training, member.training.visit
    with blamed(member.job):
        with torch.no_grad():
            for name, tensor in live.tensors.items():
                tensor.copy_(stack.tensors[name][row])
        visit.buffers = {name: stack.buffers[name][row] for name in visit.buffers}
        (optimizer,) = visit.optimizers.values()
        for column, (name, moments) in enumerate(
            stack.moments.items() if training.local.keep_optimizer else ()
        ):
            counted = {"step": torch.tensor(float(stack.counts[row, column]))} if stack.counts.size else {}
            optimizer.state[live.tensors[name]] = {
                key: values[row] for key, values in moments.items()
            } | counted
        vars(_attach(training)).update(
            global_step=training.clock.global_step + training.steps, optimizers=[optimizer]
        )
        live.model.on_train_end()
        live.model.on_fit_end()
        return visiting.send(live, training, brief)


def _attach(training: Training) -> Any:
    vars(training.model)["log"] = training.visit.recorder.log
    return stand_in_for(training)


def _optimizer(stack: Stack, training: Training) -> Optimizer:
    trainer = _attach(training)
    trainer.optimizers = [optimizer := checked_optimizer(training.model)]
    if type(optimizer) is not type(stack.template) or settings_of(optimizer) != settings_of(stack.template):
        refuse(training.model, "its optimiser differs between visits in more than the rate")
    return optimizer


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]
