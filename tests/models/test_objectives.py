"""Barlow Twins, VICReg and the spectral loss, and the functions of the rules that join any objective."""

import pytest
import torch
from torch import nn

import flight
from flight import SetupError, functional
from flight.evaluation.encoders import SavedEncoder
from flight.models import Backbone, BarlowTwins, Spectral, VICReg
from flight.rules import ClientID
from tests.references import cases
from tests.scripted import close, vector
from tests.tiny import assert_same, copied, encoder_model, federation, images, outcome

LOSSES = ("barlow_twins_loss", "vicreg_loss", "spectral_loss", "feddecorr_loss", "client_id_loss")
MODELS = [BarlowTwins, VICReg, Spectral]


@cases("objectives", *LOSSES)
def test_losses_and_gradients_match_the_reference(case):
    inputs = {name: vector(value).requires_grad_() for name, value in case["inputs"].items()}
    loss = getattr(functional, case["kind"])(**inputs, **case["options"])
    loss.backward()
    close(loss.detach(), case["loss"])
    for name, value in inputs.items():
        close(value.grad, case["gradients"][name])
        close(value.detach(), case["inputs"][name], 0)


@cases("objectives", *LOSSES)
def test_losses_are_computed_in_float32_under_autocast(case):
    function = getattr(functional, case["kind"])
    inputs = {name: vector(value).bfloat16() for name, value in case["inputs"].items()}
    with torch.autocast("cpu", torch.bfloat16):
        loss = function(**inputs, **case["options"])
    assert_same(loss, function(**{name: value.float() for name, value in inputs.items()}, **case["options"]))


@pytest.mark.parametrize("name", LOSSES[:3])
def test_collapsed_embeddings_have_finite_gradients_and_a_single_one_is_refused(name):
    function, z = getattr(functional, name), torch.zeros(3, 4, requires_grad=True)
    function(z, z).backward()
    assert z.grad.isfinite().all()
    for z1, z2 in ((z[:1], z[:1]), (z, z[:2])):
        with pytest.raises(SetupError, match="batch of 2 or more"):
            function(z1, z2)


@pytest.mark.parametrize(
    ("kind", "options", "expected"),
    [
        (BarlowTwins, {"redundancy": 0.3}, lambda *z: 0.1 * functional.barlow_twins_loss(*z, 0.3)),
        (
            VICReg,
            {"variance": 2, "covariance": 3, "scale": 0.5},
            lambda *z: functional.vicreg_loss(*z, 25, 2, 3) / 2,
        ),
        (Spectral, {"mu": 3}, lambda *z: functional.spectral_loss(*z, 3)),
    ],
)
def test_a_model_passes_its_views_separately_and_scales_its_loss(kind, options, expected):
    model, (x1, x2) = encoder_model(kind, **options), torch.rand(2, 5, 1, 8, 8)
    torch.testing.assert_close(model.loss(x1, x2), expected(model.encoder(x1), model.encoder(x2)))


@pytest.mark.parametrize(
    ("kind", "widths"), [(BarlowTwins, [2048] * 3), (VICReg, [2048] * 3), (Spectral, [2048, 1000])]
)
def test_a_wide_backbone_gets_the_published_head(kind, widths):
    head = kind(Backbone("cnn", widths=[512])).encoder.projector
    assert [layer.out_features for layer in head if isinstance(layer, nn.Linear)] == widths
    assert isinstance(head[-1], nn.BatchNorm1d) == (kind is Spectral)


@pytest.mark.parametrize("kind", MODELS)
def test_the_loops_agree_and_a_stored_run_loads_without_the_layers_that_a_rule_added(kind, tmp_path):
    def run(loop, **options):
        model = encoder_model(kind, **({"mu": 2.0} if kind is Spectral else {"scale": 0.02}))
        return federation(model, [8, 12], images, {"loop": loop}, rules=[ClientID(hidden=5)], **options).fit(
            2
        )

    result, x = run("graph", output=tmp_path), torch.rand(4, 1, 8, 8)
    assert_same(outcome(result), outcome(run("lightning")))
    loaded = flight.load_model(tmp_path)
    assert_same(copied(loaded.encoder), copied(result.model.encoder))
    assert_same(loaded.loss(x, x.flip(3)), result.model.loss(x, x.flip(3)))
    saved = SavedEncoder(tmp_path / "model.safetensors", 2, projector=True)
    torch.testing.assert_close(saved.encode(x), result.model.encoder(x))
