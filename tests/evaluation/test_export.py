import runpy

import numpy as np
import pytest
import torch
from PIL import Image

from flight.data.decoding.forms import Form, fitted
from flight.evaluation.export import export_backbone, export_paths
from flight.models.backbones import Backbone


@pytest.mark.parametrize(
    ("name", "channels", "size", "fit", "suffix"),
    [
        ("cnn", 1, 16, "crop", ".safetensors"),
        ("mlp", 3, 8, "pad", ".pt"),
        ("convnet", 3, 32, "stretch", ".pth"),
        ("resnet18", 3, 16, "crop", ".safetensors"),
        pytest.param("lenet", 1, 28, "pad", ".pt", marks=pytest.mark.slow),
        pytest.param("resnet50", 3, 96, "crop", ".pt", marks=pytest.mark.slow),
    ],
)
def test_the_loader_gives_flights_features_from_a_photo(tmp_path, name, channels, size, fit, suffix):
    scaling = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.4]} if channels == 3 else {}
    backbone = Backbone(name, channels=channels, size=size, **scaling)
    backbone(torch.rand(2, channels, size, size))  # moves the BatchNorm statistics
    weights = tmp_path / f"my-encoder{suffix}"
    export_backbone(backbone.eval(), weights, {"fit": fit, "background": "teal"}, {})

    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(130, 201, 3), dtype=np.uint8))
    pixels = bytearray(fitted(photo, Form(size, channels, fit, "teal")))
    expected = backbone(torch.frombuffer(pixels, dtype=torch.uint8).view(1, channels, size, size) / 255)
    loader = export_paths(weights)[2]
    assert "flight" not in loader.read_text()
    loaded = runpy.run_path(str(loader))
    torch.testing.assert_close(
        loaded["load"]()(loaded["preprocess"](photo)[None]), expected, atol=1e-4, rtol=1e-4
    )
