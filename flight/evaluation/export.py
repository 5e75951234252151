"""A backbone or a classifier as a plain `state_dict`, with the source code that loads it without flight."""

import io
import json
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchvision.models import ResNet

from flight.core.codec import weights_file
from flight.errors import SetupError
from flight.evaluation.encoders import is_own
from flight.files import plain, write_atomic
from flight.models.backbones import Backbone
from flight.models.norms import source_of

Files = dict[Path, bytes | str]

LOADER = '''\
"""Loads {weights}, {what}.

{use}
"""

from pathlib import Path

{imports}
{classes}

def load():
    """The {role}, in evaluation mode."""
{network}


def preprocess(image):
    """An upright 8-bit PIL image as the tensor ({channels}, {size}, {size}) that the {role} takes."""
    image = image.convert("RGB")
{fit}
    pixels = F.to_tensor({colours})
    return {result}
'''
FEATURES = 'features = load()(preprocess(PIL.Image.open("image.jpg"))[None])'
LABEL = """\
probabilities = load()(preprocess(PIL.Image.open("image.jpg"))[None]).softmax(dim=1)[0]
label = CLASSES[probabilities.argmax()]"""
PLAIN = """\
model.load_state_dict({})
return model.eval()"""
VERSIONED = """\
state = model.state_dict()  # MNASNet takes only weights that say which version they are for
state.update({})
model.load_state_dict(state)
return model.eval()"""
PROGRAM = """\
model = torch.export.load({path}).module()
model.eval = lambda: model  # it was traced in that mode, and has no other
return model"""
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
    write_files(backbone_files(backbone, weights, data, origin))


def backbone_files(backbone: Any, weights: Path, data: Mapping[str, Any], origin: Mapping[str, Any]) -> Files:
    """The content of the files of `export_paths`. `data` holds the run's data settings."""
    name, own = backbone.architecture["name"], is_own(backbone)
    description = {
        "architecture": backbone.architecture,
        "features": backbone.width,
        "preprocessing": _preprocessing(backbone, data, normalised=not own),
        "origin": dict(origin),
    }
    words = {"role": "backbone", "what": f"a {name} backbone with {backbone.width} features", "use": FEATURES}
    if own:
        return _files(backbone, None, weights, description, words)
    return _files(backbone.net, _network(backbone), weights, description, words)


def classifier_files(
    network: nn.Module,
    classes: Sequence[Any],
    backbone: Any,
    weights: Path,
    data: Mapping[str, Any],
    origin: Mapping[str, Any],
) -> Files:
    """The same for a network that gives logits: a Sequential of such a backbone and a head, or the user's module."""
    written_out = isinstance(network, nn.Sequential) and not is_own(backbone)
    description = {
        "architecture": backbone.architecture,
        "classes": list(classes),
        "preprocessing": _preprocessing(backbone, data, normalised=written_out),
        "origin": dict(origin),
    }
    words = {"role": "classifier", "what": f"a classifier of {len(classes)} classes", "use": LABEL}
    if not written_out:
        return _files(network, None, weights, description, words)
    first, head = network.children()
    source = _network(backbone)
    source.append(f"model = nn.Sequential(OrderedDict(backbone=model, head={_layer(head)}))")
    whole = nn.Sequential(OrderedDict(backbone=first.get_submodule("net"), head=head))
    return _files(whole, ["from collections import OrderedDict", *source], weights, description, words)


def write_files(files: Files) -> None:
    for path, content in files.items():
        try:
            write_atomic(path, content)
        except OSError as error:
            raise SetupError(f"Cannot write {path}: {error.strerror}. Name another place.") from error


def _preprocessing(backbone: Any, data: Mapping[str, Any], normalised: bool) -> dict[str, Any]:
    """Unless the images are `normalised` beforehand, the exported network does that itself."""
    architecture = backbone.architecture
    return {
        **{key: architecture[key] for key in ("channels", "size")},
        **{key: architecture[key] if normalised else None for key in ("mean", "std")},
        "range": [0, 1],
        "interpolation": "bilinear",
        "fit": data.get("fit", "crop"),
        "background": data.get("background", "white"),
        **{key: data[key] for key in ("pixel_min", "pixel_max") if data.get(key) is not None},
    }


def _files(
    network: nn.Module,
    source: list[str] | None,
    weights: Path,
    description: dict[str, Any],
    words: dict[str, str],
) -> Files:
    """`source` builds the network as `model`. Without it, the network is also written as a program."""
    state = {
        name: value.detach().clone(memory_format=torch.contiguous_format)
        for name, value in network.state_dict().items()
        if isinstance(value, torch.Tensor)
    }
    safe, form = weights.suffix == ".safetensors", description["preprocessing"]
    if safe:
        content = weights_file(state, {key: json.dumps(value) for key, value in description.items()})
    else:
        torch.save(state, buffer := io.BytesIO())
        content = buffer.getvalue()
    _, described, loader = export_paths(weights)
    files: Files = {weights: content, described: json.dumps(plain(description), indent=1) + "\n"}

    if source is None:
        files[program := weights.with_suffix(".pt2")] = traced(network, form)
        lines = ["import torch", *PROGRAM.format(path=_beside(program)).splitlines()]
    else:
        read = f"load_file({_beside(weights)}{'' if safe else ', weights_only=True'})"
        lines = [
            "from safetensors.torch import load_file" if safe else "from torch import load as load_file",
            "from torch import nn",
            *source,
            *(VERSIONED if "mnasnet" in description["architecture"].get("arch", "") else PLAIN)
            .format(read)
            .splitlines(),
        ]
    imports = [line for line in lines if line.startswith(("import ", "from "))]
    grey = 'image.convert("L")' + (
        '.convert("RGB")' if source and "arch" in description["architecture"] else ""
    )
    files[loader] = LOADER.format(
        **words,
        weights=weights.name,
        channels=3 if grey.endswith('"RGB")') else form["channels"],
        size=form["size"],
        imports="\n".join(
            ["from PIL import Image", *imports, "from torchvision.transforms import functional as F"]
        ),
        classes=f"\nCLASSES = {description['classes']!r}\n" if "classes" in description else "",
        network="\n".join(f"    {line}".rstrip() for line in lines if line not in imports),
        fit=FITS[form["fit"]].format(**form),
        colours=grey if form["channels"] == 1 else "image",
        result=f"F.normalize(pixels, {form['mean']}, {form['std']})" if form["mean"] else "pixels",
    )
    return files


def _beside(path: Path) -> str:
    return f"Path(__file__).with_name({json.dumps(path.name, ensure_ascii=False)})"


def traced(network: nn.Module, form: Mapping[str, Any]) -> bytes:
    """The user's network as torch runs it without their code, for batches of any length."""
    example = torch.zeros(2, form["channels"], form["size"], form["size"])
    try:
        with redirect_stderr(io.StringIO()):  # where a failure prints the graph so far
            program = torch.export.export(
                network, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
            )
        torch.export.save(program, buffer := io.BytesIO())
    except Exception as error:  # tracing runs the user's code
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(
            f"torch.export cannot trace {type(network).__name__} ({reason}). Let its `forward` not branch on the "
            "values of tensors, or use it through flight.load_backbone and flight.load_model."
        ) from error
    return buffer.getvalue()


def _network(backbone: Backbone) -> list[str]:
    """Lines that build `backbone.net` as `model`, with the imports that they need."""
    norm = backbone.architecture.get("norm")
    return [*_unconverted(backbone), *(source_of(norm) if norm else ())]


def _unconverted(backbone: Backbone) -> list[str]:
    net = backbone.net
    if backbone._source:
        return list(backbone._source)
    if not isinstance(net, ResNet):
        return ["model = nn.Sequential(", *(f"    {_layer(layer)}," for layer in net.children()), ")"]
    return [
        "from torchvision import models",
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
        case nn.GroupNorm():
            return f"nn.GroupNorm({layer.num_groups}, {layer.num_channels})"
        case nn.MaxPool2d():
            return f"nn.MaxPool2d({layer.kernel_size})"
        case nn.Dropout():
            return f"nn.Dropout({layer.p})"
        case nn.ReLU() | nn.Flatten():
            return f"nn.{type(layer).__name__}()"
    if type(layer).__name__ == "_GlobalMean":
        return "nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())"
    raise SetupError(f"flight export cannot write out a layer of type {type(layer).__name__}.")
