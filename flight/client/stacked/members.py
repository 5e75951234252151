"""Getting clients into a stack's rows and their updates out: all at once, or one by one through the module."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from lightning import LightningModule

from flight.client import visiting
from flight.client.engine import Brief, blamed
from flight.client.lean_loop import optimizer_and_schedulers, stand_in_for
from flight.client.live import LiveModel
from flight.client.stacked.rehearsal import refuse
from flight.client.stacked.stack import Stack
from flight.client.training import Training
from flight.core import ClientRule, Update, Visit
from flight.core.messages import Job
from flight.core.rule import overrides

_MODULE_HOOKS = ("on_fit_start", "on_train_start", "on_train_end", "on_fit_end")


@dataclass
class Member:
    """A client in a stack. `earlier_steps` are those that a kept Adam has counted."""

    job: Job
    training: Training
    earlier_steps: int = 0


def are_alike(jobs: list[Job], live: LiveModel, brief: Brief) -> bool:
    """Whether the clients are sent the same whole module, keep nothing, and have no hook to call."""
    hooked = any(
        overrides(rule, ClientRule, hook) for rule in brief.rules for hook in ("on_receive", "on_send")
    )
    hooked |= live.greets or any(overrides(live.model, LightningModule, hook) for hook in _MODULE_HOOKS)
    plain = all(job.weights is jobs[0].weights and not job.state for job in jobs)
    return (
        plain and not hooked and not brief.local.keep_optimizer and len(jobs[0].weights) == len(live.tensors)
    )


def enter_all(stack: Stack, live: LiveModel, visits: list[Visit]) -> None:
    live.snapshot.restore()
    stack.fill(slice(len(visits)), visits[0].weights)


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
        updates.append(
            Update(member.job.client or 0, delta, own, *facts, norm=norm if math.isfinite(norm) else None)
        )
    return updates


def enter(
    stack: Stack, row: int, live: LiveModel, job: Job, visit: Visit, brief: Brief, check: Any
) -> Member:
    with blamed(job):
        visiting.receive(live, visit, brief)
        member = Member(job, training := Training(live.model, visit, brief.rules, check))
        _attach(training)
        optimizer, _ = optimizer_and_schedulers(live.model)
        training.start([optimizer], [])
        visit.optimizers[id(optimizer)] = optimizer
        live.model.on_fit_start()
        live.model.on_train_start()
        if changed := live.changed():
            refuse(
                live.model, f"a hook or a rule sets {changed[0]} for each client, and a stack has one module"
            )
        stack.fill(row, live.tensors)
        stack.fill_buffers(row, visit.buffers)
        for parameter, state in optimizer.state.items():
            member.earlier_steps = int(state.get("step", 0))
            for key, moments in stack.moments[stack.names[id(parameter)]].items():
                moments[row].copy_(state[key])
    return member


def leave(stack: Stack, row: int, live: LiveModel, member: Member, brief: Brief) -> Update:
    training, visit = member.training, member.training.visit
    with blamed(member.job):
        with torch.no_grad():
            for name, tensor in live.tensors.items():
                tensor.copy_(stack.tensors[name][row])
        visit.buffers = {name: stack.buffers[name][row] for name in visit.buffers}
        (optimizer,) = visit.optimizers.values()
        for name, moments in stack.moments.items() if training.local.keep_optimizer else ():
            state = {key: values[row] for key, values in moments.items()}
            counted = {"step": torch.tensor(float(member.earlier_steps + training.steps))}
            optimizer.state[live.tensors[name]] = {**state, **(counted if "exp_avg" in state else {})}
        _attach(training).global_step = training.steps
        live.model.on_train_end()
        live.model.on_fit_end()
        return visiting.send(live, training, brief)


def _attach(training: Training) -> Any:
    vars(training.model)["log"] = training.visit.recorder.log
    return stand_in_for(training)
