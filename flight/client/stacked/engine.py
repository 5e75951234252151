"""Trains each run of `local.stack` consecutive clients together."""

from collections.abc import Iterator
from itertools import count, groupby, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flight.client import visiting
from flight.client.engine import Brief, blamed
from flight.client.lean_loop import has_transfer_hooks
from flight.client.live import LiveModel
from flight.client.one_by_one import OneByOne
from flight.client.replay import Replays, Step, When
from flight.client.stacked import members as door
from flight.client.stacked.checks import check_shared
from flight.client.stacked.feeding import Apart, Joined, can_join
from flight.client.stacked.members import Member
from flight.client.stacked.rehearsal import rehearse
from flight.client.stacked.stack import Stack
from flight.client.stacked.step import Place, StackedStep
from flight.client.training import Training
from flight.core import ClientRule, Update, seeding
from flight.core.contracts import allows
from flight.core.messages import Job
from flight.core.recorder import Tape
from flight.core.rule import overrides
from flight.core.usercode.reach import Reach


class _Due(NamedTuple):
    """A client's next step. Neighbours whose `key` is the same take theirs together."""

    key: Any
    epoch: int
    rates: list[float]
    group: list[tuple[int, Any, int]]


class Stacked(OneByOne):
    def __init__(self, brief: Brief, device: torch.device) -> None:
        super().__init__(brief, device)
        self._module = live = LiveModel(brief.new_model(0), device, brief.local)
        self._found = rehearse(live, brief, device)
        self._knows_place = self._found.reads_place or allows(live.model, "graph")
        untouched = not any(overrides(rule, ClientRule, "on_batch") for rule in brief.rules)
        untouched &= brief.local.loader_workers is None
        self._joins = untouched and not has_transfer_hooks(live.model) and can_join(brief.data)
        self._reads_visit = "current_visit" in Reach([live.model]).names
        self._stacks = 0
        self._make_room(min(brief.local.stack or 1, brief.clients_per_round))

    def _make_room(self, width: int) -> None:
        self.width, self._stack = (
            width,
            Stack(self._module, self._found.optimizer, width, self._found.layouts),
        )
        self._replays = Replays(self.device) if self.brief.local.loop == "graph" else None

    def _train_all(self, jobs: Iterator[Job]) -> Iterator[Update]:
        while group := list(islice(jobs, self.brief.local.stack)):
            if len(group) > self.width:  # a sampler has drawn more than clients_per_round
                self._make_room(len(group))
            updates = {update.client: update for update in self._train_together(group)}
            yield from (updates.pop(job.client or 0) for job in group)

    def _train_together(self, jobs: list[Job]) -> list[Update]:
        brief, live, stack, first = self.brief, self._module, self._stack, jobs[0]
        name = f"The stack from client {first.client} in round {first.round}"
        seed = seeding.derive(brief.seed, "stack", first.round, first.client or 0)
        # By size, so that clients with the same steps are neighbours.
        jobs = sorted(jobs, key=lambda job: -len(brief.data[job.client or 0]))
        visits = [visiting.new_visit(job, brief, self.device, placed=not self._joins) for job in jobs]
        stack.forget()
        seeding.seed_globals(seed, self.device)
        if door.are_alike(jobs, live, brief, self._reads_visit):
            with blamed(name):
                trainings = [Training(live.model, visit, brief.rules, self.check) for visit in visits]
                self._take_steps(members := door.enter_all(stack, live, jobs, trainings))
                return door.leave_all(stack, members)
        pairs = enumerate(zip(jobs, visits, strict=True))
        members = [door.enter(stack, row, live, job, visit, brief, self.check) for row, (job, visit) in pairs]
        with blamed(name):
            seeding.seed_globals(seed, self.device)
            self._take_steps(members)
        return [door.leave(stack, row, live, member, brief) for row, member in enumerate(members)]

    @torch.enable_grad()
    def _take_steps(self, members: list[Member]) -> None:
        datasets = [member.training.visit.data for member in members]
        feed = Joined(datasets, self.device) if self._joins else Apart()
        steps = [self._steps_of(member, row, feed) for row, member in enumerate(members)]
        vars(self._module.model).pop("log", None)  # each step brings its own
        self._stacks += 1
        logs = []
        while any(due := [next(own, None) for own in steps]):
            self.check()
            stop = 0
            for key, run in groupby(due, lambda own: own and own.key):
                span = slice(stop, stop := stop + len(list(run)))
                if key is not None:
                    tape = self._step(members[span.start].training, span, due[span], feed, len(members))
                    logs.append((span, tape, [_kept(entry.value, self.device) for entry in tape.entries]))
        check_shared(self._module, "its step")
        _hand_out(logs, members)

    def _steps_of(self, member: Member, row: int, feed: Any) -> Iterator[_Due]:
        training, local, visit = member.training, member.training.local, member.training.visit
        counts = self._stack.counts[row]
        fixed = (local.accumulate, local.clip_norm, local.count and training.clock, *visit.varying)
        for epoch in count():
            for group in training.by_step(feed.epoch(training, row)):
                if not training.steps or local.schedule == "linear":
                    rates = [rate * training.rate_factor() for rate in member.rates]
                forms = [feed.form(batch) for _, batch, _ in group]
                place = self._found.reads_place and (
                    epoch,
                    group[0][0],
                    len(training),
                    training.planned_steps,
                )
                visit.log("train/lr", rates[0])
                visit.rates.append(rates[0])
                training.steps += 1
                yield _Due((fixed, rates, counts.tobytes(), place, forms), epoch, rates, group)
            if training.steps == training.total_steps:
                return

    def _step(self, training: Training, span: slice, due: list[Any], feed: Any, clients: int) -> Tape:
        stack, first = self._stack, due[0]
        rows, (indices, _, sizes) = stack.rows(span.start, span.stop), zip(*first.group, strict=True)
        batches = [feed.stacked([own.group[at][1] for own in due]) for at in range(len(indices))]
        for group, rate in zip(rows.optimizer.param_groups, first.rates, strict=True):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
        for counter, steps in zip(rows.counters, stack.counts[span.start].tolist(), strict=True):
            counter.fill_(steps)
        place = Place(training.steps - 1, first.epoch, indices, self._knows_place)
        step = StackedStep(stack, rows, training, self.brief.precision, place, sizes)
        if self._replays is None:
            taken: Any = step(batches)
        else:
            key = (id(rows), training.local.accumulate, training.local.clip_norm, *training.visit.varying)
            state = [rows.tensors, rows.buffers, list(rows.optimizer.state.values())]
            when = When(self._stacks, first.epoch, training.is_ending())
            taken = self._replays.take(
                Step(step, batches, training.model, state, key, when, len(due) == clients)
            )
        if stack.counts.size:
            stack.counts[span] += taken.stepped
        return taken


def _kept(value: Any, device: torch.device) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to(device, torch.promote_types(value.dtype, torch.float32), copy=True)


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
