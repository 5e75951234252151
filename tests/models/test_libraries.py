"""timm's and torchvision's networks as backbones, against the libraries' own."""

import re

import pytest
import torch
from safetensors.torch import save_file
from torchvision import models
from torchvision.transforms.functional import normalize

from flight import SetupError
from flight.models import Backbone

timm = pytest.importorskip("timm")
IMAGENET = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


def saved(network, path):
    if path.suffix == ".safetensors":
        save_file(network.state_dict(), path)
    else:
        torch.save(network.state_dict(), path)
    return path


@pytest.mark.parametrize(("arch", "size"), [("test_resnet", 32), ("test_vit", 160)])
def test_a_timm_file_gives_timms_features_under_its_normalisation(arch, size, tmp_path):
    theirs, images = timm.create_model(arch).eval(), torch.rand(2, 3, size, size)
    ours = Backbone("timm", arch=arch, size=size, weights=saved(theirs, tmp_path / "w.safetensors")).eval()
    inputs = normalize(images, theirs.pretrained_cfg["mean"], theirs.pretrained_cfg["std"])
    torch.testing.assert_close(
        ours(images), theirs.forward_head(theirs.forward_features(inputs), pre_logits=True)
    )


def test_a_torchvision_checkpoint_gives_torchvisions_features_also_of_grey_images(tmp_path):
    theirs, grey = models.shufflenet_v2_x0_5().eval(), torch.rand(2, 1, 32, 32)
    wrapped = {
        "epoch": 3,
        "state_dict": {f"module.{name}": value for name, value in theirs.state_dict().items()},
    }
    torch.save(wrapped, tmp_path / "w.pth")
    ours = Backbone("torchvision", arch="shufflenet_v2_x0_5", channels=1, weights=tmp_path / "w.pth").eval()
    theirs.fc = torch.nn.Identity()
    torch.testing.assert_close(ours(grey), theirs(normalize(grey.repeat(1, 3, 1, 1), *IMAGENET)))
    assert ours.width == 1024


def test_a_vits_positions_are_brought_to_the_images_size(tmp_path):
    theirs = timm.create_model("test_vit")
    ours = Backbone("timm", arch="test_vit", size=32, weights=saved(theirs, tmp_path / "w.pt"))
    assert ours.net.pos_embed.shape[1] == 1 + (32 // 16) ** 2
    assert torch.equal(ours.net.blocks[0].attn.qkv.weight, theirs.blocks[0].attn.qkv.weight)


def test_pretrained_takes_the_librarys_download_and_a_failed_one_is_explained(monkeypatch):
    theirs = models.squeezenet1_1()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: theirs.state_dict())
    ours = Backbone("torchvision", arch="squeezenet1_1", pretrained=True)
    assert torch.equal(ours.net.features[0].weight, theirs.features[0].weight)

    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", offline)
    with pytest.raises(SetupError, match=r"no route.*backbone\.weights=FILE"):
        Backbone("torchvision", arch="squeezenet1_1", pretrained=True)


def test_the_hash_follows_the_tensors_and_not_the_file(tmp_path):
    one, other = (timm.create_model("test_resnet") for _ in range(2))
    files = [
        saved(one, tmp_path / "a.pt"),
        saved(one, tmp_path / "b.safetensors"),
        saved(other, tmp_path / "c.pt"),
    ]
    first, same, third = (Backbone("timm", arch="test_resnet", weights=file).weights_hash for file in files)
    assert first == same != third


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {name: value for name, value in state.items() if "layer2" not in name}, "is missing"),
        (lambda state: {**state, "layer9.weight": torch.ones(1)}, "no place for layer9"),
        (lambda state: {**state, "bn1.weight": torch.ones(1)}, "has shape"),
        (lambda state: torch.nn.Linear(1, 1), "cannot be read as plain tensors"),
        (lambda state: [1, 2], "holds no state_dict"),
    ],
)
def test_weights_are_loaded_whole_or_refused(change, message, tmp_path):
    torch.save(change(timm.create_model("test_resnet").state_dict()), tmp_path / "w.pt")
    with pytest.raises(SetupError, match=message):
        Backbone("timm", arch="test_resnet", weights=tmp_path / "w.pt")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("timm", {}, "needs backbone.arch"),
        ("timm", {"arch": "resnet81"}, "Did you mean"),
        ("timm", {"arch": "resnet18.nobody"}, "Check its name"),
        ("timm", {"arch": "test_resnet", "pretrained": True, "weights": "w.pt"}, "Leave one out"),
        ("timm", {"arch": "test_resnet", "weights": "absent.pt"}, "is not a file"),
        ("timm", {"arch": "test_resnet", "mean": [0, 0], "std": [1, 1]}, "for each channel"),
        ("torchvision", {"arch": "resnet18.V9"}, "IMAGENET1K_V1"),
        ("torchvision", {"arch": "vit_b_16", "size": 30}, "data.size"),
        ("torchvision", {"arch": "squeezenet1_1", "size": 8}, "data.size"),
        ("cnn", {"pretrained": True}, "backbone=timm"),
    ],
)
def test_what_cannot_be_built_is_refused(name, options, message):
    with pytest.raises(SetupError, match=message):
        Backbone(name, **options)


def test_a_frozen_backbone_stays_in_evaluation_mode():
    backbone = Backbone("cnn", freeze=True).train()
    assert not any(layer.training for layer in backbone.modules())
    assert not any(parameter.requires_grad for parameter in backbone.parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "now", "published"),
    [
        ("densenet121", r"(denselayer\d+\.(?:norm|conv))([12])", r"\1.\2"),
        ("vit_b_32", r"mlp\.([03])", lambda found: f"mlp.linear_{1 + int(found[1]) // 3}"),
    ],
)
def test_torchvisions_files_with_older_names_load(arch, now, published, tmp_path):
    state = models.get_model(arch).state_dict()
    torch.save({re.sub(now, published, name): value for name, value in state.items()}, tmp_path / "w.pth")
    loaded = Backbone("torchvision", arch=arch, size=64, weights=tmp_path / "w.pth").net.state_dict()
    assert all(
        torch.equal(value, state[name]) for name, value in loaded.items() if "pos_embedding" not in name
    )


@pytest.mark.slow
def test_an_inception_gets_the_inputs_that_torchvision_gives_it_with_its_weights(tmp_path):
    theirs, images = models.googlenet(transform_input=True, init_weights=False), torch.rand(2, 3, 64, 64)
    for layer in theirs.modules():  # under which the features depend on the image
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    ours = Backbone("torchvision", arch="googlenet", size=64, weights=saved(theirs, tmp_path / "w.pth"))
    theirs.fc = torch.nn.Identity()
    expected = theirs.eval()(normalize(images, *IMAGENET))
    torch.testing.assert_close(ours.eval()(images), expected, atol=1e-3, rtol=1e-3)
