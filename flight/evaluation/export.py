"""A backbone as a plain `state_dict`, with the source code that loads it without flight."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchvision.models import ResNet

from flight.core.codec import weights_file
from flight.errors import SetupError
from flight.files import write_atomic, write_json
from flight.models.backbones import Backbone

LOADER = '''\
"""Loads {weights}, a {name} backbone with {width} features.

features = load()(preprocess(PIL.Image.open("image.jpg"))[None])
"""

from pathlib import Path

{imports}


def load():
    """The backbone, in evaluation mode."""
{network}
    model.load_state_dict({read})
    return model.eval()


def preprocess(image):
    """An upright 8-bit PIL image as the tensor ({channels}, {size}, {size}) that the backbone takes."""
    image = image.convert("RGB")
{fit}
    pixels = F.to_tensor({colours})
    return {result}
'''
FITS = {
    "crop": """\
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    image = image.crop((left, top, left + side, top + side))
    image = image.resize(({size}, {size}), Image.Resampling.BILINEAR, reducing_gap=3.0)""",
    "stretch": """\
    image = image.resize(({size}, {size}), Image.Resampling.BILINEAR, reducing_gap=3.0)""",
    "pad": """\
    sides = [max(1, round(side * ({size} / max(image.size)))) for side in image.size]
    inner = image.resize(sides, Image.Resampling.BILINEAR, reducing_gap=3.0)
    image = Image.new("RGB", ({size}, {size}), {background!r})
    image.paste(inner, (({size} - inner.width) // 2, ({size} - inner.height) // 2))""",
}


def export_paths(weights: Path) -> list[Path]:
    """The weights, their description and their loader."""
    return [
        weights,
        weights.with_suffix(".json"),
        weights.with_name(f"load_{weights.stem.replace('-', '_')}.py"),
    ]


def export_backbone(
    backbone: Backbone, weights: Path, data: Mapping[str, Any], origin: Mapping[str, Any]
) -> None:
    """Write the files of `export_paths`. `data` holds the run's data settings."""
    architecture = backbone.architecture
    preprocessing = {
        **{key: architecture[key] for key in ("channels", "size", "mean", "std")},
        "range": [0, 1],
        "interpolation": "bilinear",
        "fit": data.get("fit", "crop"),
        "background": data.get("background", "white"),
        **{key: data[key] for key in ("pixel_min", "pixel_max") if data.get(key) is not None},
    }
    description = {
        "architecture": architecture,
        "features": backbone.width,
        "preprocessing": preprocessing,
        "origin": dict(origin),
    }
    state = {
        name: value.clone(memory_format=torch.contiguous_format)
        for name, value in backbone.net.state_dict().items()
    }
    if weights.suffix == ".safetensors":
        content = weights_file(state, {key: json.dumps(value) for key, value in description.items()})
    else:
        torch.save(state, buffer := io.BytesIO())
        content = buffer.getvalue()
    _, described, loader = export_paths(weights)
    try:
        write_atomic(weights, content)
        write_json(described, description)
        write_atomic(loader, _loader(backbone, weights, preprocessing))
    except OSError as error:
        raise SetupError(f"Cannot write {weights}: {error.strerror}. Name another place.") from error


def _loader(backbone: Backbone, weights: Path, form: Mapping[str, Any]) -> str:
    path = f"Path(__file__).with_name({json.dumps(weights.name, ensure_ascii=False)})"
    safe = weights.suffix == ".safetensors"
    imports = [
        "from PIL import Image",
        "from safetensors.torch import load_file" if safe else "from torch import load as load_file",
        "from torch import nn",
        *(["from torchvision import models"] if isinstance(backbone.net, ResNet) else []),
        "from torchvision.transforms import functional as F",
    ]
    return LOADER.format(
        weights=weights.name,
        name=backbone.architecture["name"],
        width=backbone.width,
        channels=form["channels"],
        size=form["size"],
        imports="\n".join(imports),
        network="\n".join(f"    {line}" for line in _network(backbone)),
        read=f"load_file({path})" if safe else f"load_file({path}, weights_only=True)",
        fit=FITS[form["fit"]].format(**form),
        colours='image.convert("L")' if form["channels"] == 1 else "image",
        result=f"F.normalize(pixels, {form['mean']}, {form['std']})" if form["mean"] else "pixels",
    )


def _network(backbone: Backbone) -> list[str]:
    net = backbone.net
    if not isinstance(net, ResNet):
        return ["model = nn.Sequential(", *(f"    {_layer(layer)}," for layer in net.children()), ")"]
    return [
        f"model = models.{backbone.architecture['name']}()",
        f"model.conv1 = {_layer(net.conv1)}",
        *(["model.maxpool = nn.Identity()"] if isinstance(net.maxpool, nn.Identity) else []),
        "model.fc = nn.Identity()",
    ]


def _layer(layer: nn.Module) -> str:
    """Source code for a layer of one of the built-in backbones."""
    match layer:
        case nn.Conv2d():
            sizes = f"{layer.in_channels}, {layer.out_channels}, {layer.kernel_size[0]}"
            steps = f"stride={layer.stride[0]}, padding={layer.padding[0]}"
            return f"nn.Conv2d({sizes}, {steps}, bias={layer.bias is not None})"
        case nn.Linear():
            return f"nn.Linear({layer.in_features}, {layer.out_features})"
        case nn.BatchNorm2d():
            return f"nn.BatchNorm2d({layer.num_features})"
        case nn.MaxPool2d():
            return f"nn.MaxPool2d({layer.kernel_size})"
        case nn.Dropout():
            return f"nn.Dropout({layer.p})"
        case nn.ReLU() | nn.Flatten():
            return f"nn.{type(layer).__name__}()"
    if type(layer).__name__ == "_GlobalMean":
        return "nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())"
    raise SetupError(f"flight export cannot write out a layer of type {type(layer).__name__}.")
