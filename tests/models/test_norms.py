"""GroupNorm and standardised convolutions, from the command line to the exported loader."""

import runpy
from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import flight
from flight import SetupError
from flight.cli import main
from flight.config.compose import load_settings
from flight.evaluation.export import export_backbone
from flight.functional import standardize_weight
from flight.models import Backbone
from flight.models.backbones import main_path_convolutions
from flight.models.norms import StandardizedConv2d, apply_norm
from tests.references import cases
from tests.scripted import close, vector
from tests.tiny import assert_same, copied


@cases("objectives", "standardize_weight")
def test_standardised_weights_match_the_reference(case):
    weight = vector(case["inputs"]["weight"])
    close(standardize_weight(weight), case["output"])
    close(standardize_weight(weight.contiguous(memory_format=torch.channels_last)), case["output"])
    assert torch.autograd.gradcheck(standardize_weight, weight.requires_grad_())


def test_groups_have_four_channels_or_the_next_number_that_divides():
    backbone = Backbone("cnn", widths=[3, 10, 14, 18, 64], norm="group")
    assert [layer.num_groups for layer in backbone.net[1:-1:3]] == [1, 2, 2, 3, 16]
    assert not list(backbone.buffers())


def test_convolutions_keep_their_raw_weights_and_their_place_in_the_divergence():
    torch.manual_seed(0)
    plain = Backbone("resnet18", size=8)
    torch.manual_seed(0)
    backbone, x = Backbone("resnet18", size=8, norm="group_ws"), torch.rand(2, 3, 8, 8)
    assert_same(dict(backbone.named_parameters()), dict(plain.named_parameters()))
    assert sum(isinstance(layer, StandardizedConv2d) for layer in backbone.modules()) == 20
    assert main_path_convolutions(backbone) == main_path_convolutions(plain)
    stem = backbone.net.conv1
    torch.testing.assert_close(stem(x), F.conv2d(x, standardize_weight(stem.weight), padding=1))


@pytest.mark.parametrize("side", [7, 8])
def test_timms_layers_keep_their_activation_and_padding(side):
    layers = pytest.importorskip("timm.layers")
    network = nn.Sequential(layers.Conv2dSame(3, 8, 3, stride=2), layers.BatchNormAct2d(8, act_layer=nn.SiLU))
    x, weight, bias = torch.rand(2, 3, side, 9), standardize_weight(network[0].weight), network[0].bias
    apply_norm(network, "group_ws", "it")
    torch.testing.assert_close(
        network(x), F.silu(F.group_norm(layers.conv2d_same(x, weight, bias, (2, 2)), 2))
    )


@pytest.mark.parametrize(
    ("name", "arch", "norm", "suffix"),
    [
        ("cnn", None, "group", "safetensors"),
        ("cnn", None, "group_ws", "pt"),
        ("resnet18", None, "group_ws", "safetensors"),
        ("torchvision", "mobilenet_v3_small", "group_ws", "safetensors"),
        ("timm", "tf_mobilenetv3_small_minimal_100", "group_ws", "pt"),
    ],
)
def test_an_exported_loader_computes_the_same_and_its_weights_need_the_same_norm(
    name, arch, norm, suffix, tmp_path
):
    if name == "timm":
        pytest.importorskip("timm")
    backbone, path = Backbone(name, arch=arch, norm=norm).eval(), tmp_path / f"net.{suffix}"
    export_backbone(backbone, path, {}, {})
    loader, x = tmp_path / "load_net.py", torch.rand(2, 3, 32, 32).double()
    assert "flight" not in loader.read_text()
    torch.testing.assert_close(
        runpy.run_path(loader)["load"]().double()(x), deepcopy(backbone.net).double()(x)
    )
    assert_same(copied(Backbone(name, arch=arch, norm=norm, weights=path)), copied(backbone))
    with pytest.raises(SetupError, match=f"trained with backbone.norm={norm}"):
        Backbone(name, arch=arch, norm="group" if norm == "group_ws" else "group_ws", weights=path)


def test_a_run_records_its_norm_and_hands_it_on(tmp_path):
    common = "rounds=1 data.limit=40 data.test_limit=20 clients=2 local.steps=1 wandb.mode=disabled".split()
    first, second = tmp_path / "first", tmp_path / "second"
    assert main(["train", *common, "model=spectral", "backbone.norm=group_ws", f"output={first}"]) == 0
    assert main(["train", *common, "model=supervised", f"init={first}", f"output={second}"]) == 0
    for folder in (first, second):
        assert isinstance(flight.load_model(folder).backbone.net[0], StandardizedConv2d)
    assert any(isinstance(layer, nn.BatchNorm1d) for layer in flight.load_model(first).encoder.projector)


def test_batch_is_the_default_however_it_is_spelt():
    assert load_settings({"backbone.norm": "batch"}) == load_settings({})
    assert Backbone("mlp", norm="batch").architecture == Backbone("mlp").architecture


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "lenet", "norm": "group"}, "lenet has none"),
        ({"norm": "groups"}, "Did you mean group"),
        (
            {"name": "torchvision", "arch": "resnet18", "pretrained": True, "norm": "group"},
            "pretrained weights",
        ),
    ],
)
def test_a_norm_that_cannot_serve_is_refused(options, message):
    with pytest.raises(SetupError, match=message):
        Backbone(**options)
