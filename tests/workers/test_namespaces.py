"""What a script changes in its Python modules and classes reaches spawned workers, or is refused."""

import functools
import importlib
import linecache
import sys
import threading

import pytest
import torch

from flight import SetupError
from flight.core.usercode import namespaces
from tests.tiny import assert_same, federation, outcome

OPTIONS = """
from argparse import Namespace
ARGS = Namespace(shift=0.0)
LATE = 0.0
"""
MODELS = """
import threading
import torch
import own_options
from tests.tiny import Net

RATE, TABLE, BIAS, LOCK, ACTIVATION = 0.1, {"scale": [1.0]}, torch.rand(4), threading.Lock(), torch.tanh


def late():
    import own_late
    return own_late.VALUE


class Mine(Net):
    weight = 1.0

    def penalty(self):
        return 0.0

    def training_step(self, batch, batch_idx):
        with LOCK:
            x = ACTIVATION(batch[0] * TABLE["scale"][0] + own_options.ARGS.shift + BIAS + late())
        return self.weight * super().training_step([x, batch[1]], batch_idx) + self.penalty()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    sources = {"own_options": OPTIONS, "own_late": "VALUE = 0.0", "own_models": MODELS}
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    yield [importlib.import_module(name) for name in sources]
    for name in sources:
        del sys.modules[name]


def test_changed_values_reach_the_workers(own):
    options, late, models = own
    options.ARGS.shift, late.VALUE = 0.5, 0.25
    models.RATE, models.TABLE["scale"][0], models.ACTIVATION = 0.01, 2.0, torch.sigmoid
    models.Mine.weight, models.Mine.penalty = 3.0, lambda self: self.head.weight.sum()
    assert_same(*(outcome(federation(models.Mine(), workers=count).fit(2)) for count in (2, 1)))


CELL = """
from flight import ClientRule

class Options:
    def __getattr__(self, name):
        return {"pull": 0.5}[name] if name[0] != "_" else object.__getattribute__(self, name)

OPTIONS = Options()

class Pulls(ClientRule):
    def on_receive(self, model, visit):
        self.start = model.head.bias.clone()

    def adjust_gradients(self, model, visit):
        model.head.bias.grad += OPTIONS.pull * (model.head.bias - self.start)
"""


def test_a_notebooks_rule_is_understood_by_the_workers(monkeypatch):
    monkeypatch.setitem(linecache.cache, "cell-1.py", (len(CELL), None, CELL.splitlines(True), "cell-1.py"))
    exec(compile(CELL, "cell-1.py", "exec"), cell := {"__name__": "__main__"})
    assert_same(*(outcome(federation(rules=[cell["Pulls"]()], workers=count).fit(2)) for count in (2, 1)))


def test_a_changed_value_that_cannot_be_copied_is_refused(own):
    own[2].TABLE["lock"] = threading.Lock()
    with pytest.raises(SetupError, match=r"own_models\.TABLE, which cannot be copied"):
        namespaces.Namespaces([own[2].Mine()]).pack([("own_models", "", "TABLE")])


def test_a_function_that_was_replaced_under_its_own_name_is_refused(own):
    own[2].Mine.penalty = functools.wraps(own[2].Mine.penalty)(
        eval("lambda self: 1.0", {"__name__": "__main__"})
    )
    with pytest.raises(SetupError, match=r"Mine\.penalty, which was replaced"):
        federation(own[2].Mine(), workers=2).fit(1)
