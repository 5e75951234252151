"""Whole runs of the supervised baselines, against the weights that their original code gives."""

from pkgutil import resolve_name

import pytest
import torch
from lightning import LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from flight import Federation, LocalTraining
from flight.functional import fednova_steps
from tests.references import cases
from tests.scripted import Cohorts, Watch, close, vector


class Layers(LightningModule):
    def __init__(self, case):
        super().__init__()
        initial = {name: vector(value) for name, value in case["initial"].items()}
        for name in ("body", "bn", "head"):
            if (weight := initial.get(f"{name}.weight")) is None:
                continue
            biased = f"{name}.bias" in initial
            layer = nn.BatchNorm1d(len(weight)) if name == "bn" else nn.Linear(*weight.shape[::-1], biased)
            self.add_module(name, layer.double())
        self.load_state_dict(initial, strict=False)
        self.options = {key: case[key] for key in ("lr", "momentum", "weight_decay")}

    def forward(self, x):
        if hasattr(self, "body"):
            x = (self.bn(self.body(x)) if hasattr(self, "bn") else self.body(x)).tanh()
        return self.head(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), **self.options)


def examples(entry):
    return TensorDataset(vector(entry["x"]), torch.tensor(entry["y"]))


def built(entry):
    return resolve_name(f"flight.{entry['class']}")(**entry["arguments"])


def follow(case, **local):
    watch, options = Watch(), {"rules": [built(rule) for rule in case.get("rules", ())]}
    if "aggregator" in case:
        options["aggregator"] = built(case["aggregator"])
    if "cohorts" in case:
        options["sampler"] = Cohorts(case["cohorts"])
    if "unseen" in case:
        options["unseen_data"] = [(examples(own["adapt"]), examples(own["test"])) for own in case["unseen"]]
    result = Federation(
        Layers(case),
        [examples(client) for client in case["clients"]],
        local=LocalTraining(epochs=case["epochs"], batch_size=case["batch_size"], drop_last=False, **local),
        callbacks=[watch],
        accelerator="cpu",
        progress=False,
        **options,
    ).fit(case["rounds"])
    for weights, expected in zip(watch.weights, case["weights"], strict=True):
        assert weights.keys() == expected.keys()
        for name, value in expected.items():
            close(weights[name], value)
    for client, expected in enumerate(case.get("client_models", ())):
        tensors = result.client_model(client).state_dict()
        for name, value in expected.items():
            close(tensors[name], value)
    for key, values in case.get("metrics", {}).items():
        close(result.metrics[key][1:].tolist(), values, 1e-5)
    for steps, effective in case.get("fednova_steps", ()):
        close(fednova_steps(steps, case["momentum"]), effective)


@cases("methods")
@pytest.mark.parametrize("loop", ["lightning", "lean"])
def test_a_run_follows_the_original_code(case, loop):
    follow(case, loop=loop)


@cases("methods", but=("moon", "fedrep", "ditto"))
def test_so_does_a_stack(case):
    follow(case, stack=3)
