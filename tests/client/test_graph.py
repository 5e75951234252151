"""Slots give the lean loop's bits. With a GPU, every test here also runs on it, where the steps are captured."""

import random

import pytest
import torch
from torch.utils.data import Dataset

from flight import ClientRule, SetupError
from flight.aggregators import FedDyn, FedProx, Local, Median
from flight.client import replay
from flight.data import Augment
from flight.faults import ALIE, Gaussian, LabelFlip, SignFlip
from flight.models import BYOL, Backbone, MoCo, MultiTask, Optimizer, SimCLR, SimSiam, Supervised
from flight.rules import BYOLUpdate, FedEMA, FedU
from tests.tiny import (
    DEVICES,
    Net,
    assert_same,
    copied,
    encoder_model,
    federation,
    images,
    points,
    stored,
    untimed,
)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture
def agree(device, monkeypatch):
    def check(model, local=None, sizes=(12, 9, 16), make=images, rounds=2, **options):
        def run(**loop):
            own = {"epochs": 2, "schedule": "cosine", **(local or {}), **loop}
            result = federation(model, sizes, make, own, accelerator=device, **options).fit(rounds)
            clients = range(len(sizes))
            state = [result._run.store.get(client) for client in clients]
            return (
                [copied(result.client_model(client)) for client in clients],
                state,
                untimed(result._run.rows),
            )

        lean = run(loop="lean")
        assert not replayed
        assert_same(run(loop="graph", lanes=2), lean)
        assert replayed
        assert lean[2][-1]["train/loss"] != lean[2][1]["train/loss"]
        return lean

    replayed, original = [], replay._Graph._replay
    monkeypatch.setattr(replay._Graph, "_replay", lambda *args: replayed.append(1) or original(*args))
    return check


def classifier(kind=Supervised, backbone="cnn", size=8, **options):
    torch.manual_seed(0)
    widths = {"widths": [4, 6]} if backbone in ("cnn", "mlp") else {}
    options = {"augment": Augment(pad=1, rotation=10, blur=0.5), "optimizer": Optimizer(), **options}
    return kind(Backbone(backbone, channels=1, size=size, mean=[0.5], std=[0.3], **widths), 3, **options)


class Declared(Net):
    fastest_loop = "graph"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (BYOL, {}),
        (BYOL, {"stop_gradient": False}),
        (BYOL, {"ema": False, "predictor": "none"}),
        (SimSiam, {}),
        (SimSiam, {"predictor": "none", "stop_gradient": False}),
        (SimCLR, {}),
        (MoCo, {"queue": 10}),
        (MoCo, {"queue": 6, "projector": "mlp"}),
    ],
)
def test_every_encoder(kind, options, agree):
    agree(encoder_model(kind, **options))


@pytest.mark.parametrize("backbone", ["mlp", "pfl_cnn"])
def test_a_classifier_with_a_private_head(backbone, agree):
    agree(classifier(backbone=backbone, private_head=True))


def test_clients_with_modules_of_their_own_and_unused_parameters(agree):
    agree(lambda client: classifier(MultiTask, hidden=4, out=2), {"keep_optimizer": True})


@pytest.mark.parametrize(
    "options",
    [
        {"rules": [FedEMA()], "clients_per_round": 2, "rounds": 3},
        {"rules": [FedEMA(divergence="global")], "aggregator": FedDyn(0.1), "precision": "bf16-mixed"},
        {"rules": [FedU(0.01)], "aggregator": FedProx(0.5)},
        {"rules": [BYOLUpdate("both", "local", aggregate_encoder="target")]},
        {"aggregator": Local()},
    ],
)
def test_every_update_rule(options, agree):
    agree(encoder_model(), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"aggregator": FedDyn(0.1, size_weighted=True)},
        {"callbacks": [LabelFlip([1]), Gaussian([0], 0.01)]},
        {"callbacks": [SignFlip([1]), ALIE([2])], "aggregator": Median(1)},
    ],
)
def test_penalties_and_faults(options, agree):
    agree(classifier(), **options)


@pytest.mark.parametrize(
    "local",
    [
        {"epochs": None, "steps": 7, "accumulate": 2},
        {"accumulate": 2, "clip_norm": 0.05, "drop_last": False, "epochs": 4},
        {"schedule": "linear", "warmup": 0.3, "keep_optimizer": True},
        {"keep_statistics": True, "drop_last": False},
    ],
)
def test_every_budget(local, agree):
    agree(encoder_model(), local, sizes=(11, 3, 22), aggregator=FedProx(0.1))


class Noisy(Dataset):
    def __init__(self, size, seed):
        self.inner = points(size, seed)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        x, y = self.inner[index]
        return x + random.random() * torch.rand(4), y


class Towards(ClientRule):
    fastest_loop = "graph"

    def on_receive(self, model, visit):
        visit.buffer("anchor", model.head.bias).add_(visit.weights["head.bias"] + visit.client)
        visit.vary(visit.round)

    def adjust_gradients(self, model, visit):
        model.head.bias.grad.add_(
            model.head.bias - visit.buffer("anchor", model.head.bias), alpha=visit.round
        )
        visit.log("pull", model.head.bias.grad.norm())


def test_a_users_module_and_rule_opt_in_and_their_data_draw_as_alone(agree):
    class Warming(Net):
        fastest_loop = "graph"

        def on_train_epoch_start(self):
            self.factor = 1 + self.current_epoch

        def training_step(self, batch, batch_idx):
            self.log("largest", batch[0].max(), reduce_fx="max")
            return {"loss": self.factor * super().training_step(batch, batch_idx)}

    agree(Warming(norm=True, dropout=0.3, momentum=0.5), make=Noisy, rules=[Towards()])


def test_lanes_restarts_and_workers_change_no_bit(device, tmp_path):
    def run(name, rounds=3, lanes=None, **options):
        local, output = {"loop": "graph", "lanes": lanes}, tmp_path / name
        options |= {"rules": [FedEMA()], "accelerator": device, "output": output}
        federation(encoder_model(), [8, 20, 4, 12, 8], images, local, **options).fit(rounds)
        return stored(output)

    straight = run("straight")
    run("continued", rounds=1, lanes=5)
    assert_same(run("continued", lanes=2, cache_mb=0), straight)
    assert_same(run("workers", lanes=2, workers=2), straight)


def test_a_client_that_diverges_is_excluded_and_spoils_no_slot(agree):
    def make(size, seed):
        data = points(size, seed)
        data.tensors[0].mul_(torch.inf if seed == 0 else 1)
        return data

    rows = agree(Declared(momentum=0.9), make=make, non_finite="exclude")[2]
    assert rows[-1]["updates/rejected_clients"] == [0]


def stepping(step):
    def training_step(self, batch, batch_idx):
        return step(self, Net.training_step(self, batch, batch_idx), batch_idx)

    model = type("Odd", (Net,), {"fastest_loop": "graph", "training_step": training_step})()
    model.register_buffer("mean", torch.zeros(()))
    model.count = 0
    return model


class Stale(ClientRule):
    fastest_loop = "graph"

    def adjust_gradients(self, model, visit):
        model.head.bias.grad.add_(model.head.bias - visit.weights["head.bias"])


class Subclass(BYOL):
    pass


@pytest.mark.parametrize(
    ("model", "rules", "cause"),
    [
        (Net(), [], "Net does not declare"),
        (type("Heir", (Declared,), {})(), [], "Heir does not declare"),
        (encoder_model(Subclass), [], "Subclass does not declare"),
        (Declared(), [type("Mine", (ClientRule,), {"on_send": lambda *_: None})()], "Mine does not declare"),
        (classifier(augment=torch.sin), [], "sin does not declare"),
        (classifier(optimizer=Optimizer("adam")), [], "uses Adam"),
        (stepping(lambda self, loss, _: setattr(self, "mean", loss.detach()) or loss), [], "assigns to mean"),
        (
            stepping(lambda self, loss, _: setattr(self, "count", self.count + 1) or loss),
            [],
            "assigns to count",
        ),
        (stepping(lambda self, loss, index: loss * (1 + index)), [], "differ in the weights"),
        (stepping(lambda self, loss, _: loss * (1 + (self.global_step > 1))), [], "differ in the weights"),
        (Declared(), [Stale()], "differ in the weights"),
    ],
)
def test_what_cannot_be_replayed_is_an_error_and_never_a_result(model, rules, cause, device):
    with pytest.raises(SetupError, match=cause):
        federation(model, local={"loop": "graph", "lanes": 1}, rules=rules, accelerator=device).fit(2)


def test_a_step_that_would_reorder_the_datas_draws_is_refused():
    with pytest.raises(SetupError, match="draw random numbers"):
        federation(Declared(), make=Noisy, local={"loop": "graph", "accumulate": 2}).fit(1)
