"""A description tells apart whatever differs, and is the same in every process."""

import collections
import dataclasses
import enum
import functools
import json
import logging
import operator
import os
import re
import subprocess
import sys
import threading
from argparse import Namespace
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchmetrics
import yaml
from omegaconf import OmegaConf
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR, SequentialLR
from torchvision import transforms
from torchvision.transforms import v2

from flight import Callback
from flight.core.describe import describe, outline
from flight.runfolder.identity import describe_module, outline_module
from tests.tiny import Net, encoder_model


class Private:
    def __init__(self, value):
        self._value = value

    def scale(self, x):
        return x * self._value

    @functools.cached_property
    def doubled(self):
        return 2 * self._value


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Named(Callback):
    def __init__(self, name):
        pass


class Steps(list):
    pass


@dataclasses.dataclass
class Rising:
    def __call__(self, done):
        return done


class Falling(Rising):
    pass


class Mode(enum.IntEnum):
    A, B = 1, 2


def enclosing(value):
    def scaled(x):
        return x * value

    return scaled


def with_default(value):
    def scaled(x, by=value):
        return x * by

    return scaled


def compiled(text, **names):
    return eval(text, names)


def circular(value):
    first = SimpleNamespace(value=value)
    first.other = SimpleNamespace(back=first)
    return first


def with_attribute(holder, value):
    holder.value = value
    return holder


KINDS = {
    "namespace": lambda v: Namespace(inner=SimpleNamespace(rate=v)),
    "partial": lambda v: functools.partial(F.cross_entropy, label_smoothing=v / 10),
    "positional partial": lambda v: functools.partial(operator.mul, v),
    "compose": lambda v: v2.Compose([v2.RandomApply([v2.RandomRotation(v)])]),
    "old compose": lambda v: transforms.Compose([transforms.Normalize([v], [1])]),
    "lambda transform": lambda v: v2.Lambda(enclosing(v)),
    "omegaconf list": lambda v: OmegaConf.create({"a": v, "b": ["${a}"]}).b,
    "omegaconf with gaps": lambda v: Namespace(c=OmegaConf.create({"a": [v], "b": "???", "c": "${no:x}"})),
    "private": Private,
    "slots": Slotted,
    "method": lambda v: Private(v).scale,
    "closure": enclosing,
    "decorated": lambda v: torch.no_grad()(enclosing(v)),
    "cached": lambda v: functools.cache(enclosing(v)),
    "default": with_default,
    "literal": lambda v: compiled(f"lambda x: x * {v}"),
    "operator": lambda v: compiled(f"lambda x: x {'+-'[v - 1]} 1"),
    "global": lambda v: compiled("lambda x: x * rate", rate=v),
    "entry of a global": lambda v: compiled("lambda x: x * args.rate", args=Namespace(rate=v)),
    "enum": Mode,
    "dtype": lambda v: (torch.float16, torch.bfloat16)[v - 1],
    "bytes": lambda v: bytes([v]),
    "fraction": lambda v: Fraction(1, v),
    "pattern": lambda v: re.compile("a" * v),
    "getter": operator.itemgetter,
    "deque": lambda v: collections.deque([v]),
    "own list": lambda v: with_attribute(Steps([1]), v),
    "set of objects": lambda v: {Private(v), Private(5), "a", "b"},
    "objects as keys": lambda v: {Private(v): 1, Private(5): 2},
    "circle": circular,
    "long": lambda v: Namespace(values=[*range(5000), v]),
    "tensor": lambda v: Namespace(weights=torch.tensor([v]).to_sparse()),
    "array of objects": lambda v: np.array([Private(v)]),
    "distribution": lambda v: torch.distributions.Beta(v, 1.0),
    "class of a dataclass": lambda v: (Rising, Falling)[v - 1](),
    "argument called name": Named,
    "beside resources": lambda v: Namespace(
        v=v, lock=threading.Lock(), log=logging.getLogger("a"), rng=np.random.default_rng(), out=sys.stdout
    ),
}
PLACES = {
    "attribute": lambda held: with_attribute(Net(), held),
    "layer": lambda held: with_attribute(Net(), with_attribute(type("Own", (nn.Module,), {})(), held)),
}


def scheduled(factor):
    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            parts = [LambdaLR(optimizer, lambda step: 1), LambdaLR(optimizer, lambda step: factor**step)]
            return [optimizer], [SequentialLR(optimizer, parts, [5])]

    return Scheduled()


def unseeded():
    """A module whose random weights can be reached in several ways."""
    model = Net()
    torch.seed()
    model.extra = layer = nn.utils.spectral_norm(nn.Linear(2, 2))
    model.accuracy = torchmetrics.Accuracy("binary")
    model.listed, model.call, model.bound = [layer], lambda x: model(x), model.forward
    model.optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    return model


def everything():
    found = {name: describe(make(1)) for name, make in KINDS.items() if name != "beside resources"}
    return json.dumps({**found, "module": describe_module(unseeded())})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", KINDS)
def test_a_value_counts_wherever_it_lies(kind):
    make = KINDS[kind]
    assert describe(make(1)) == describe(make(1)) != describe(make(2))
    assert yaml.safe_load(text := yaml.safe_dump(describe(make(1)))) == describe(make(1))
    assert len(text) < 4000
    for place in PLACES.values():
        one, same, other = (describe_module(place(make(v))) for v in (1, 1, 2))
        assert one == same != other


def test_every_process_gives_the_same_description():
    command = [sys.executable, "-c", "from tests.core.test_describe import *; print(everything())"]
    there = subprocess.check_output(
        command, cwd=Path(__file__).parents[2], env={**os.environ, "PYTHONHASHSEED": "7"}, text=True
    )
    assert json.loads(there) == json.loads(everything())


@pytest.mark.parametrize("name", ["name", "layers", "optimizer"])
def test_an_attribute_is_not_hidden_by_what_flight_records_under_its_name(name):
    models = [Net(), Net()]
    for value, model in enumerate(models):
        setattr(model, name, value)
    assert describe_module(models[0]) != describe_module(models[1])


def test_a_module_among_the_hyperparameters_counts_without_its_random_weights():
    def described(smoothing):
        model = Net()
        torch.seed()
        model.hparams.update(loss=nn.CrossEntropyLoss(label_smoothing=smoothing), built_from=nn.Linear(2, 2))
        return describe_module(model)

    assert described(0.1) == described(0.1) != described(0.2)


def test_a_schedulers_function_counts():
    assert (
        describe_module(scheduled(0.5)) == describe_module(scheduled(0.5)) != describe_module(scheduled(0.9))
    )


def test_a_cache_and_a_nan_are_no_difference():
    used = Private(1)
    assert used.doubled
    assert describe([used, float("nan")]) == describe([Private(1), float("nan")])


def test_what_cannot_be_looked_into_is_pointed_out():
    class Remote(collections.UserDict):
        def __getitem__(self, key):
            raise ConnectionError("no server")

    with pytest.warns(UserWarning, match="cannot look into a Remote"):
        assert describe(Remote(a=1)) == "Remote"


def test_plain_settings_are_described_as_before_so_that_old_and_new_runs_share_a_cell():
    for model in (Net(norm=True, dropout=0.1), encoder_model()):
        assert describe_module(model) == outline_module(model)
    plain = {"a": (1, 2.0), 3: Path("b"), (1, "c"): {4}, "f": F.relu, "t": torch.ones(2), "k": nn.ReLU}
    assert describe(plain) == outline(plain)
