"""Trains each run of `local.stack` consecutive clients together."""

from collections.abc import Iterator
from itertools import count, groupby, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flight.client import visiting
from flight.client.engine import Brief, blamed
from flight.client.lean_loop import has_transfer_hooks, stand_in_for
from flight.client.live import LiveModel
from flight.client.one_by_one import OneByOne
from flight.client.replay import Replays, Step
from flight.client.stacked import members as door
from flight.client.stacked.feeding import Apart, Joined, can_join
from flight.client.stacked.members import Member
from flight.client.stacked.rehearsal import refuse, rehearse, set_place
from flight.client.stacked.stack import Stack
from flight.client.stacked.step import StackedStep, Unshared
from flight.client.training import Training
from flight.core import ClientRule, Update, seeding
from flight.core.contracts import allows
from flight.core.messages import Job
from flight.core.recorder import Tape
from flight.core.rule import overrides


class _Due(NamedTuple):
    """A client's next step. Neighbours whose `key` is the same take theirs together."""

    key: Any
    epoch: int
    rate_factor: float
    group: list[tuple[int, Any, int]]


class Stacked(OneByOne):
    def __init__(self, brief: Brief, device: torch.device) -> None:
        super().__init__(brief, device)
        self.width = min(brief.local.stack or 1, brief.clients_per_round)
        self._module = live = LiveModel(brief.new_model(0), device, brief.local)
        self._findings = found = rehearse(live, brief, device)
        self._stack = Stack(live, found.optimizer, self.width, found.layouts)
        self._base_rates = [float(group["lr"]) for group in found.optimizer.param_groups]
        self._knows_place = found.reads_place or allows(live.model, "graph")
        untouched = not any(overrides(rule, ClientRule, "on_batch") for rule in brief.rules)
        self._joins = untouched and not has_transfer_hooks(live.model) and can_join(brief.data)
        self._replays = Replays(device) if brief.local.loop == "graph" else None
        self._stacks = 0

    def _train_all(self, jobs: Iterator[Job]) -> Iterator[Update]:
        while group := list(islice(jobs, self.brief.local.stack)):
            if len(group) > self.width:  # a sampler has drawn more than clients_per_round
                self.width = len(group)
                self._stack = Stack(
                    self._module, self._findings.optimizer, self.width, self._findings.layouts
                )
                self._replays = self._replays and Replays(self.device)
            updates = {update.client: update for update in self._train_together(group)}
            yield from (updates.pop(job.client or 0) for job in group)

    def _train_together(self, jobs: list[Job]) -> list[Update]:
        brief, live, stack, first = self.brief, self._module, self._stack, jobs[0]
        # By size, so that clients with the same steps are neighbours.
        jobs = sorted(jobs, key=lambda job: -len(brief.data[job.client or 0]))
        visits = [visiting.new_visit(job, brief, self.device, placed=not self._joins) for job in jobs]
        pairs, alike = zip(jobs, visits, strict=True), door.are_alike(jobs, live, brief)
        stack.forget()
        if alike:
            door.enter_all(stack, live, visits)
            members = [
                Member(job, Training(live.model, visit, brief.rules, self.check)) for job, visit in pairs
            ]
        else:
            members = [
                door.enter(stack, row, live, *pair, brief, self.check) for row, pair in enumerate(pairs)
            ]
        with blamed(f"The stack from client {first.client} in round {first.round}"), torch.enable_grad():
            seeding.seed_globals(
                seeding.derive(brief.seed, "stack", first.round, first.client or 0), self.device
            )
            self._take_steps(members)
        if alike:
            return door.leave_all(stack, members)
        return [door.leave(stack, row, live, member, brief) for row, member in enumerate(members)]

    def _take_steps(self, members: list[Member]) -> None:
        datasets = [member.training.visit.data for member in members]
        feed = Joined(datasets, self.device) if self._joins else Apart()
        steps = [self._steps_of(member, row, feed) for row, member in enumerate(members)]
        trainer, logs = stand_in_for(members[0].training), []
        vars(self._module.model).pop("log", None)  # each step brings its own
        self._stacks += 1
        while any(due := [next(own, None) for own in steps]):
            self.check()
            for key, run in groupby(range(len(due)), lambda row: due[row] and due[row].key):  # type: ignore[union-attr]
                if key is not None:
                    start, *rest = run
                    span = slice(start, start + 1 + len(rest))
                    tape = self._step(members[start], span, due[span], feed, trainer, len(members))
                    logs.append((span, tape, [_kept(entry.value) for entry in tape.entries]))
        if changed := self._module.changed():
            refuse(
                self._module.model, f"its step changes {changed[0]}, which would be one for all the clients"
            )
        _hand_out(logs, members)

    def _steps_of(self, member: Member, row: int, feed: Any) -> Iterator[_Due]:
        training, local, visit = member.training, member.training.local, member.training.visit
        fixed = (member.earlier_steps, local.accumulate, local.clip_norm, *visit.varying)
        factor = training.rate_factor()
        for epoch in count():
            for group in training.by_step(feed.epoch(training, row)):
                factor = training.rate_factor() if local.schedule == "linear" else factor
                place = (
                    (epoch, group[0][0], len(training), training.total_steps)
                    if self._findings.reads_place
                    else ()
                )
                visit.log("train/lr", self._base_rates[0] * factor)
                training.steps += 1
                yield _Due(
                    (fixed, factor, place, [feed.form(batch) for _, batch, _ in group]), epoch, factor, group
                )
            if training.steps == training.total_steps:
                return

    def _step(
        self, first: Member, span: slice, due: list[Any], feed: Any, trainer: Any, clients: int
    ) -> Tape:
        training, rows, done = (
            first.training,
            self._stack.rows(span.start, span.stop),
            first.training.steps - 1,
        )
        indices, _, sizes = zip(*due[0].group, strict=True)
        batches = [feed.stacked([own.group[at][1] for own in due]) for at in range(len(indices))]
        for group, rate in zip(rows.optimizer.param_groups, self._base_rates, strict=True):
            rate *= due[0].rate_factor
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        for counter in rows.counters:
            counter.fill_(first.earlier_steps + done)
        set_place(trainer, training, due[0].epoch, indices[-1], self._knows_place)
        known = indices if self._knows_place else [Unshared()] * len(indices)
        step = StackedStep(self._stack, rows, training, self.brief.precision, done, known, sizes)
        if self._replays is None:
            return step(batches)
        key = (id(rows), training.local.accumulate, training.local.clip_norm, *training.visit.varying)
        state = [rows.tensors, rows.buffers, list(rows.optimizer.state.values())]
        place, common = (self._stacks, due[0].epoch), len(due) == clients
        return self._replays.take(Step(step, batches, training.model, state, key, place, common))


def _kept(value: Any) -> Any:
    return (
        value.to(torch.promote_types(value.dtype, torch.float32), copy=True)
        if isinstance(value, Tensor)
        else value
    )


def _hand_out(logs: list[tuple[slice, Tape, list[Any]]], members: list[Member]) -> None:
    """Give each client's recorder its own values, after one wait for the device."""
    tensors = [value for *_, values in logs for value in values if isinstance(value, Tensor)]
    numbers = iter(torch.cat(tensors).tolist() if tensors else ())
    for span, tape, values in logs:
        own = members[span]
        columns = [
            list(islice(numbers, len(own))) if isinstance(v, Tensor) else [v] * len(own) for v in values
        ]
        for member, row in zip(own, zip(*columns, strict=True), strict=True):
            member.training.visit.recorder.extend(tape, row)
