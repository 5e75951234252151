import pytest
import torch
from lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader

from flight import SetupError
from flight.models import BYOL, Backbone, MoCo, SimCLR, SimSiam, Supervised
from flight.models.backbones import main_path_convolutions
from tests.tiny import Spy, assert_same, encoder_model, federation, pictures, under


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_sizes_are_the_published_ones():
    with torch.device("meta"):
        backbone = Backbone("resnet18")
        byol, moco, moco_v2 = BYOL(backbone), MoCo(backbone), MoCo(backbone, projector="mlp")
        large = Backbone("resnet50", size=224)
    sizes = [count(part) for part in (backbone, byol.encoder, byol.predictor, moco.encoder, moco_v2.encoder)]
    assert sizes == [11_168_832, 21_668_928, 16_791_552, 11_234_496, 11_498_176]
    assert count(large) == 25_557_032 - 2048 * 1000 - 1000  # torchvision's, without its classifier
    assert [len(main_path_convolutions(net)) for net in (backbone, large)] == [17, 49]


def test_convolutions_are_found_by_role_and_run_channels_last():
    assert main_path_convolutions(nn.ModuleDict({"conv": nn.Linear(1, 1), "x": nn.Conv2d(1, 1, 1)})) == [
        "x.weight"
    ]
    backbone, seen = Backbone("cnn"), []
    backbone.net[3].register_forward_hook(lambda module, inputs, output: seen.append(output))
    backbone(torch.rand(2, 3, 32, 32))
    assert seen[0].is_contiguous(memory_format=torch.channels_last)
    assert not seen[0].is_contiguous()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [BYOL, SimSiam, SimCLR, MoCo, Supervised])
def test_each_model_learns_under_a_plain_trainer(kind):
    torch.manual_seed(0)
    if kind is Supervised:
        model = Supervised(Backbone("cnn", channels=1, widths=[8]), 3)
    else:
        model = encoder_model(
            kind, **({"queue": 8, "temperature": 0.5, "momentum": 0.5} if kind is MoCo else {})
        )
    model.augment = lambda images: images + 0.01 * torch.randn_like(images)
    assert not any(
        layer.num_batches_tracked for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)
    )
    options = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "accelerator": "cpu",
    }
    losses = []
    model.on_train_batch_end = lambda outputs, *rest: losses.append(outputs["loss"].item())
    Trainer(max_epochs=10, enable_model_summary=False, **options).fit(
        model, DataLoader(pictures(16), batch_size=16)
    )
    assert losses[-1] < losses[1]


def visit(model, steps=1):
    spy = Spy()
    federation(model, [4], pictures, rules=[spy], local={"steps": steps}).fit(1)
    return spy.before[1, 0], spy.after[1, 0]


def test_byols_target_follows_after_the_step_with_statistics_of_its_own():
    before, after = visit(encoder_model(momentum=0.75))
    name = "backbone.net.0.weight"
    expected = 0.75 * before[f"encoder.{name}"] + 0.25 * after[f"encoder.{name}"]
    torch.testing.assert_close(after[f"target.{name}"], expected)
    assert not torch.equal(after[f"target.{name}"], after[f"encoder.{name}"])
    assert [after[f"{net}.backbone.net.1.num_batches_tracked"] for net in ("encoder", "target")] == [2, 2]


def test_mocos_key_encoder_follows_before_the_step():
    name, model = "backbone.net.0.weight", encoder_model(MoCo, momentum=0.75, queue=6)
    (start, one), (_, two) = visit(model), visit(model, steps=2)
    assert_same(one[f"target.{name}"], start[f"encoder.{name}"])
    torch.testing.assert_close(
        two[f"target.{name}"], 0.75 * start[f"encoder.{name}"] + 0.25 * one[f"encoder.{name}"]
    )


@pytest.mark.parametrize("stop_gradient", [True, False])
def test_without_ema_the_target_moves_only_if_the_optimiser_trains_it(stop_gradient):
    before, after = visit(encoder_model(ema=False, stop_gradient=stop_gradient))
    name = "target.backbone.net.0.weight"
    assert torch.equal(before[name], after[name]) == stop_gradient


def test_byol_without_a_predictor_has_none():
    assert not under("predictor", encoder_model(predictor="none").state_dict())


def test_conv_default_starts_each_kernel_as_conv2d_does():
    for init, variance in (
        (None, lambda w: 2 / w[:, 0].numel()),
        ("conv_default", lambda w: 1 / 3 / w[0].numel()),
    ):
        for layer in Backbone("resnet18", init=init).modules():
            if isinstance(layer, torch.nn.Conv2d):
                assert layer.weight.var().item() == pytest.approx(variance(layer.weight), rel=0.2)
    with pytest.raises(SetupError, match="for the ResNets"):
        Backbone("cnn", init="conv_default")


def test_the_network_of_pfl_research_has_its_published_size():
    assert (
        sum(parameter.numel() for parameter in Supervised(Backbone("pfl_cnn"), 10).parameters()) == 1_626_442
    )
