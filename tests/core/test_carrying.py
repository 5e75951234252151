"""Undeclared state is refused where a result would depend on it, and nowhere else."""

import itertools
import random
import warnings
from collections import defaultdict
from typing import ClassVar

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, Subset

from flight import Callback, ClientRule, SetupError
from tests.tiny import Net, Spy, assert_same, federation, outcome, points, stored, summary_of

TOTALS = {"steps": 0}
SEEN = []
steps = 0


def scaled(batch, factor):
    return [batch[0] * (1 + 0.01 * factor), batch[1]]


class Counter(ClientRule):
    def __init__(self):
        self.count = 0

    def on_batch(self, batch, visit):
        self.count += 1
        return scaled(batch, self.count)


class LateCounter(Counter):
    """Has no effect for a long time."""

    def on_batch(self, batch, visit):
        self.count += 1
        return scaled(batch, 1) if self.count > 1000 else batch


class PassedOn(Counter):
    def on_receive(self, model, visit):
        self.count += 1
        self.factor = self.count

    def on_batch(self, batch, visit):
        return scaled(batch, self.factor)


class Logged(Counter):
    def on_batch(self, batch, visit):
        return batch

    def on_send(self, model, visit):
        self.count = self.count + 1
        visit.log("count", self.count)


class Draws(ClientRule):
    def __init__(self, draw):
        self.draw = draw

    def on_batch(self, batch, visit):
        return scaled(batch, self.draw())


class Noisy(ClientRule):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def on_batch(self, batch, visit):
        return scaled(batch, torch.rand((), generator=self.generator))


class Ticks(ClientRule):
    def __init__(self):
        self.ticks = itertools.count()

    def on_batch(self, batch, visit):
        return scaled(batch, next(self.ticks))


class ByClient(ClientRule):
    def __init__(self):
        self.last = {}

    def on_receive(self, model, visit):
        if visit.client in self.last:
            model.head.bias.copy_(self.last[visit.client])

    def on_send(self, model, visit):
        self.last[visit.client] = model.head.bias.clone()


class FirstEver(ClientRule):
    anchor = None

    def on_receive(self, model, visit):
        if self.anchor is None:
            self.anchor = model.head.bias.clone()

    def adjust_gradients(self, model, visit):
        model.head.bias.grad += model.head.bias - self.anchor


class Meter:
    def __init__(self):
        self.sum = 0.0

    def add(self, value):
        self.sum += value

    def mean(self):
        return self.sum / 10


class Metered(ClientRule):
    def __init__(self):
        self.meter = Meter()

    def on_batch(self, batch, visit):
        self.meter.add(float(batch[0].sum()))
        return scaled(batch, self.meter.mean())


class OnServer(ClientRule):
    factor = 0

    def on_batch(self, batch, visit):
        return scaled(batch, self.factor)

    def after_aggregate(self, state, client, round):
        self.factor = round.number


class ClassCounter(Net):
    calls = 0

    def training_step(self, batch, batch_idx):
        type(self).calls += 1
        return super().training_step(scaled(batch, self.calls % 7), batch_idx)


class GlobalCounter(Net):
    def training_step(self, batch, batch_idx):
        global steps
        steps += 1
        return super().training_step(scaled(batch, steps % 7), batch_idx)


def tick():
    TOTALS["steps"] += 1
    return TOTALS["steps"] % 7


class Items(Dataset):
    def __init__(self, size, seed):
        self.items = points(size, seed)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


class Jittered(Items):
    def __init__(self, size, seed):
        super().__init__(size, seed)
        self.rng = np.random.default_rng(seed)

    def __getitem__(self, index):
        return scaled(self.items[index], self.rng.random())


def closure():
    generator = random.Random(0)
    return Draws(lambda: generator.random())


CARRYING = {
    "Counter.count": lambda: {"rules": [Counter()]},
    "LateCounter.count": lambda: {"rules": [LateCounter()]},
    "PassedOn.count": lambda: {"rules": [PassedOn()]},
    "Logged.count": lambda: {"rules": [Logged()]},
    "Noisy.generator": lambda: {"rules": [Noisy()]},
    "Ticks.ticks": lambda: {"rules": [Ticks()]},
    "ByClient.last": lambda: {"rules": [ByClient()]},
    "FirstEver.anchor": lambda: {"rules": [FirstEver()]},
    "Meter.sum": lambda: {"rules": [Metered()]},
    "OnServer.factor": lambda: {"rules": [OnServer()]},
    "generator": lambda: {"rules": [closure()]},
    "Draws.draw": lambda: {"rules": [Draws(np.random.default_rng(0).random)]},
    "TOTALS": lambda: {"rules": [Draws(tick)]},
    "ClassCounter.calls": lambda: {"model": ClassCounter()},
    "test_carrying.steps": lambda: {"model": GlobalCounter()},
    "Jittered.rng": lambda: {"make": lambda size, seed: Subset(Jittered(size, seed), range(size))},
}


@pytest.fixture
def new_process(monkeypatch):
    def start():
        monkeypatch.setattr(ClassCounter, "calls", 0)
        monkeypatch.setitem(TOTALS, "steps", 0)
        monkeypatch.setitem(globals(), "steps", 0)

    return start


@pytest.mark.parametrize("name", CARRYING)
def test_state_that_visits_read_gets_a_warning_and_the_run_is_not_continued(name, tmp_path, new_process):
    new_process()
    with pytest.warns(UserWarning, match=f"{name} changes during the run"):
        federation(**CARRYING[name](), output=tmp_path).fit(2)
    before = stored(tmp_path)
    new_process()
    federation(**CARRYING[name](), output=tmp_path).fit(2)  # it still opens
    new_process()
    with pytest.raises(SetupError, match=f"{name} changes.*No checkpoint"):
        federation(**CARRYING[name](), output=tmp_path).fit(3)
    assert_same(stored(tmp_path), before)
    assert summary_of(tmp_path)["status"] == "finished"


def test_a_run_that_was_not_watched_is_refused_before_its_next_round_is_stored(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Counter, "scratch_attributes", ("count",), raising=False)
        federation(rules=[Counter()], output=tmp_path).fit(2)
    with pytest.raises(SetupError, match=r"Counter\.count"):
        federation(rules=[Counter()], output=tmp_path).fit(3)
    assert summary_of(tmp_path)["round"] == 2


@pytest.mark.filterwarnings("ignore:Counter.count")
def test_the_same_objects_may_go_on_in_the_same_process(tmp_path):
    stepwise = federation(rules=[Counter()], output=tmp_path)
    stepwise.fit(1)
    assert_same(outcome(stepwise.fit(3)), outcome(federation(rules=[Counter()]).fit(3)))


def test_state_on_another_worker_alone_is_refused_in_the_first_round(tmp_path):
    def make(size, seed):
        return Jittered(size, seed) if seed == 1 else points(size, seed)  # the largest goes to worker 1

    with pytest.raises(SetupError, match=r"Jittered\.rng.*depend on `workers`.*on worker 1"):
        federation(make=make, workers=2, output=tmp_path).fit(1)
    assert summary_of(tmp_path)["round"] == 0


class Records(ClientRule):
    def __init__(self):
        self.calls, self.order, self.norm, self.by_round, self.meter = 0, [], {}, defaultdict(list), Meter()

    def on_batch(self, batch, visit):
        self.calls += 1
        self.client = visit.client
        self.order.append((self.calls, visit.client))
        if visit.client not in self.norm:
            self.norm[visit.client] = 0
        self.norm[visit.client] = max(self.norm.get(visit.client, 0), batch[0].norm())
        self.by_round[visit.round].append(batch[0].sum())
        self.meter.add(1)
        SEEN.append(visit.round)
        if self.calls > 10**6:
            raise RuntimeError("too many")
        return scaled(batch, visit.client + batch[0].norm() + batch[0].sum())

    def report(self):
        return self.order, self.meter.mean()


class Anchored(ClientRule):
    def __init__(self):
        self.anchors, self.generator = {}, torch.Generator()

    def on_receive(self, model, visit):
        self._start(model)
        self.generator.manual_seed(visit.round)

    def _start(self, model):
        self.step = 0
        for name, parameter in model.named_parameters():
            self.anchors[name] = parameter.clone()

    def adjust_gradients(self, model, visit):
        self.step += 1
        for key, parameter in model.named_parameters():
            parameter.grad += (
                (parameter - self.anchors[key]) / self.step * torch.rand((), generator=self.generator)
            )


class Cached(Items):
    def __init__(self, size, seed):
        super().__init__(size, seed)
        self.cache, self.hits, self.handle = {}, 0, None

    def __getitem__(self, index):
        if self.handle is None:
            self.handle = list(self.items)
        if index in self.cache:
            self.hits += 1
            return self.cache[index]
        self.cache[index] = self.handle[index]
        return self.cache[index]


class Reseeded(Jittered):
    def __getitem__(self, index):
        self.rng = np.random.default_rng(index)
        return scaled(self.items[index], self.rng.random() + random.random())


class Tabled(Net):
    tables: ClassVar = {}

    def __init__(self):
        super().__init__()
        self.calls, self.generator = 0, torch.Generator()

    def training_step(self, batch, batch_idx):
        self.calls += 1
        length = len(batch[0])
        if length not in self.tables:
            self.tables[length] = torch.arange(length)[:, None]
        factor = self.tables[length] * self.calls * torch.rand((), generator=self.generator)
        return super().training_step(scaled(batch, factor), batch_idx)


class Keeps(Callback):
    """Declares its rule's state as its own."""

    def __init__(self):
        self.rule = Counter()

    def rules(self):
        return [self.rule]

    def state_dict(self):
        return {"count": self.rule.count}

    def load_state_dict(self, state):
        self.rule.count = state["count"]


HARMLESS = {
    "spy": lambda: {"rules": [Spy()]},
    "records": lambda: {"rules": [Records()]},
    "set in each visit": lambda: {"rules": [Anchored()]},
    "cache": lambda: {"make": Cached},
    "reseeded": lambda: {"make": Reseeded},
    "module": lambda: {"model": Tabled()},
    "declared": lambda: {"callbacks": [Keeps()]},
}


@pytest.mark.parametrize("name", HARMLESS)
def test_records_scratch_values_and_caches_are_left_alone(name, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*during the run")
        federation(**HARMLESS[name](), output=tmp_path).fit(1)
        Tabled.tables.clear()
        continued = federation(**HARMLESS[name](), output=tmp_path).fit(3)
        assert_same(outcome(continued), outcome(federation(**HARMLESS[name]()).fit(3)))


@pytest.mark.parametrize(
    ("lines", "carries"),
    [
        (["self.count += 1", "return scaled(batch, self.count)"], True),
        (["type(self).count += 1", "visit.log('count', self.count)", "return batch"], True),
        (["self.seen.append(1)", "batch = scaled(batch, len(self.seen))", "return batch"], True),
        (
            [
                "self.count += 1",
                "self.seen.append(self.count)",
                "self.last[visit.client] = 1",
                "return batch",
            ],
            False,
        ),
        (["type(self).count += 1", "return batch"], False),
        (["self.count = visit.round", "return scaled(batch, self.count)"], False),
    ],
)
def test_code_without_source_is_judged_by_its_bytecode(lines, carries):
    head = "class Typed(ClientRule):\n count, seen, last = 0, [], {}\n def on_batch(self, batch, visit):"
    exec(
        "\n  ".join([head, *lines]),
        typed := {"__name__": "__main__", "ClientRule": ClientRule, "scaled": scaled},
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        federation(rules=[typed["Typed"]()]).fit(1)
    assert any("during the run" in str(warning.message) for warning in caught) == carries


def test_they_are_left_alone_by_two_workers_too():
    def run(workers):
        rules = [Spy(), Records(), Anchored()]
        return outcome(federation(Tabled(), make=Cached, rules=rules, workers=workers).fit(2))

    assert_same(run(2), run(1))
