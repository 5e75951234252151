"""A result hands out the models that were scored, whatever happens afterwards."""

import gc
import shutil
import tempfile
from types import MethodType

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from flight import RunError
from flight.aggregators import FedAvg, FedDyn, Local
from flight.server import shelf
from tests.tiny import Net, federation, points

TEST = points(30, 9)


class Warming(Net):
    """Its scores depend on a private head, on extra state and on a plain attribute."""

    private_modules = ("head",)

    def __init__(self, scale=1.0):
        super().__init__()
        self.scale, self.seen = scale, []

    def forward(self, x):
        return super().forward(x) * self.scale * (1 + len(self.seen))

    def on_train_batch_end(self, *_):
        self.seen.append(1)

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


class SendsOtherWeights(FedAvg):
    def weights_for(self, client, run):
        return run.weights.step(torch.full_like(run.weights.flat, 0.1 * client))


def unpicklable():
    model = Warming()
    nn.utils.parametrizations.weight_norm(model.body[0])
    return model


def patched():
    def forward(self, x):
        return 2 * Warming.forward(self, x)

    model = Warming()
    model.forward = MethodType(forward, model)
    return model


def assert_scores_as_logged(result):
    last, (x, y) = result.metrics.iloc[-1], TEST.tensors
    for client in range(3):
        logged = last.get(f"client/{client}/test/loss", last["test/loss"])
        for model in filter(None, (result.model, result.client_model(client))):
            assert not model.training
            assert F.cross_entropy(model(x), y).item() == pytest.approx(logged, rel=1e-5)


@pytest.mark.parametrize("cache_mb", [0, 512])
@pytest.mark.parametrize(
    ("model", "aggregator"),
    [
        (Net, FedDyn),
        (Net, SendsOtherWeights),
        (Net, Local),
        (Warming, FedDyn),
        (lambda: lambda _: Warming(), Local),
    ],
)
def test_nothing_that_is_done_later_reaches_a_result(model, aggregator, cache_mb, tmp_path):
    model, folder = model(), tmp_path / "run"
    parts = {"aggregator": aggregator(), "test_data": TEST, "cache_mb": cache_mb, "output": folder}
    first = federation(model, **parts)
    results = [
        first.fit(1),
        first.fit(1),
        first.fit(4),
        federation(model, seed=1, **parts).fit(2, overwrite=True),
    ]
    shutil.rmtree(folder)
    for parameter in model.parameters() if isinstance(model, nn.Module) else ():
        parameter.data.zero_()
    for result, rounds in zip(results, (1, 1, 4, 2), strict=True):
        assert len(result.metrics) == rounds + 1
        assert_scores_as_logged(result)


@pytest.mark.parametrize("make", [Warming, unpicklable, patched])
def test_a_function_that_makes_modules_is_not_asked_again(make):
    def model(client):
        made = make()
        made.scale, made.tied = scale + client, made.head
        return made

    scale = 1.0
    result = federation(model, test_data=TEST).fit(2)
    scale = 5.0
    assert_scores_as_logged(result)
    first = result.client_model(1)
    assert first.tied is first.head


def test_each_call_gives_a_model_of_its_own_with_the_clients_extra_state():
    result = federation(Warming(), local={"steps": 2}).fit(3)
    result.client_model(0).seen.clear()
    assert len(result.client_model(0).seen) == 6


def test_clients_models_wait_outside_memory(monkeypatch):
    class Counted(Warming):
        pass

    monkeypatch.setattr(shelf, "IN_MEMORY", 1)
    result = federation(lambda _: Counted(), sizes=[4] * 30, cache_mb=0).fit(1)
    gc.collect()
    assert sum(type(each) is Counted for each in gc.get_objects()) < 15
    assert len(result.client_model(29).seen) == 1


def test_without_room_for_them_the_run_finishes_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(shelf, "IN_MEMORY", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.warns(UserWarning, match="TMPDIR"):
        result = federation(Warming(), output=tmp_path / "run").fit(1)
    assert len(list(tmp_path.glob("run/clients/*"))) == 3
    with pytest.raises(RunError, match="TMPDIR"):
        result.client_model(0)
