"""What `local.loop=auto` chooses. Only the choice is made here, so a GPU need not exist."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import flight
from flight import ClientRule, LocalTraining, SetupError
from flight.aggregators import FedDyn
from flight.client.choice import choose_loop
from flight.models import BYOL, Backbone, Optimizer, Supervised
from flight.rules import FedEMA
from tests.tiny import Net, assert_same, encoder_model, federation, images, outcome, summary_of


class Lean(Net):
    fastest_loop = "lean"


class OwnBackbone(nn.Flatten):
    width = 64


class NeedsClosure(torch.optim.SGD):
    def step(self, closure):
        return super().step(closure)


def rule(**members):
    return type("Mine", (ClientRule,), members)()


def classifier(backbone=None, **options):
    return Supervised(backbone or Backbone("mlp", channels=1, size=8, widths=[4]), 3, **options)


def with_own_layer():
    model = classifier()
    model.backbone.net.append(OwnBackbone())
    return model


def sends(*_):
    pass


@pytest.mark.parametrize(
    ("model", "options", "loop"),
    [
        (encoder_model(), {"rules": [FedEMA()], "aggregator": FedDyn()}, "lean"),
        (classifier(optimizer=Optimizer("adam")), {}, "lean"),
        (lambda client: classifier(), {}, "lean"),
        (Lean(), {}, "lean"),
        (classifier(type("Safe", (OwnBackbone,), {"fastest_loop": "graph"})()), {}, "lean"),
        (classifier(), {"rules": [rule(on_send=sends, fastest_loop="lean")]}, "lean"),
        (Net(), {}, "lightning"),
        (type("Heir", (Lean,), {})(), {}, "lightning"),
        (encoder_model(type("Heir", (BYOL,), {})), {}, "lightning"),
        (classifier(OwnBackbone()), {}, "lightning"),
        (with_own_layer(), {}, "lightning"),
        (classifier(augment=torch.sin), {}, "lightning"),
        (classifier(optimizer=torch.optim.LBFGS), {}, "lightning"),
        (classifier(optimizer=NeedsClosure), {}, "lightning"),
        (classifier(), {"rules": [rule(on_send=sends)]}, "lightning"),
        (encoder_model(), {"rules": [type("Heir", (FedEMA,), {})()]}, "lightning"),
        (lambda client: Net() if client == 2 else Lean(), {}, "lightning"),
    ],
)
def test_the_fastest_loop_that_every_part_allows(model, options, loop):
    plan = federation(model, **{"make": images, **options}, local={"loop": "auto"}).check(1).plan
    assert plan.local.loop == loop
    assert choose_loop(replace(plan, local=LocalTraining()), torch.device("cuda")).local.loop == loop


def test_loss_scaling_gets_the_trainer():
    plan = federation(classifier(), make=images).check(1).plan
    scaled = replace(plan, local=LocalTraining(), precision="16-mixed")
    assert choose_loop(scaled, torch.device("cuda")).local.loop == "lightning"


@pytest.mark.parametrize("optimizer", [Optimizer(), torch.optim.LBFGS])
def test_the_default_gives_the_trainers_bits(optimizer):
    model = classifier(optimizer=optimizer)
    assert LocalTraining().loop == "auto"
    auto, real = (
        federation(model, make=images, local={"loop": loop}).fit(2) for loop in ("auto", "lightning")
    )
    assert_same(outcome(auto), outcome(real))


def test_the_choice_is_printed_with_its_reason_and_recorded(tmp_path, capsys):
    words = "model=supervised data.limit=50 rounds=1 wandb.mode=disabled progress=false accelerator=cpu"
    flight.build([*words.split(), f"output={tmp_path}"]).fit()
    assert "Training on cpu with local.loop=lean." in capsys.readouterr().err
    assert (summary_of(tmp_path)["device"], summary_of(tmp_path)["loop"]) == ("cpu", "lean")
    federation(local={"loop": "auto"}, progress=True).fit(1)
    assert "local.loop=lightning. Net does not declare" in capsys.readouterr().err


def test_a_misspelt_declaration_is_refused():
    with pytest.raises(SetupError, match="Did you mean graph"):
        federation(type("Odd", (Net,), {"fastest_loop": "grahp"})(), local={"loop": "auto"}).fit(1)


def test_lanes_without_the_graph_loop_are_pointed_out():
    with pytest.warns(UserWarning, match="no effect without local.loop=graph"):
        federation(local={"loop": "auto", "lanes": 2}).check(1)
    with pytest.raises(SetupError, match="needs local"):
        LocalTraining(loop="lean", lanes=2)
