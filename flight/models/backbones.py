"""Networks from images in [0, 1] to feature vectors."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet
from typing_extensions import Self

from flight.core import seeding
from flight.core.tracing import is_stacked
from flight.errors import SetupError, check_choice, check_count
from flight.errors.limits import check_weights
from flight.models.libraries import LIBRARIES, Published, State
from flight.models.norms import apply_norm
from flight.models.pretrained import check_norm, frozen, load_whole, misfit, read_weights, state_hash

BACKBONES = ("cnn", "mlp", "resnet18", "resnet50", "lenet", "convnet", "pfl_cnn", *LIBRARIES)
SMALL_IMAGE = 64  # up to this many pixels a side, a ResNet has a 3×3 stem and no max-pool


class Backbone(nn.Module):
    """A network that maps images to feature vectors, on which the built-in models put their heads.

    It takes a batch of shape (batch, channels, size, size) with values from 0 to 1, and returns (batch, `width`).

    Args:
        name: The kind of network. "cnn" is 3×3 convolutions of stride 2 with BatchNorm, and "mlp" is dense layers.
            "resnet18" and "resnet50" are torchvision's, with a smaller stem for images of up to 64 pixels. "lenet" is
            the CIFAR network of FedDyn (Acar et al., 2021), "convnet" that of clustered sampling (Fraboni et al.,
            2021), and "pfl_cnn" that of pfl-research. "timm" and "torchvision" are any `arch` of that library,
            without its classifier.
        channels: The number of channels that the images have. A library's network takes grey images as three equal
            channels.
        size: The images' side in pixels.
        widths: The width of each layer of "cnn" or "mlp". The defaults are (16, 32, 64, 128) and (200, 200).
        mean: A value for each channel, which is subtracted from the images first. By default nothing is, except that
            a library's network gets the mean that its weights expect.
        std: A value for each channel, by which the images are divided next. Give it together with `mean`.
        init: "conv_default" starts a ResNet's kernels as `nn.Conv2d` does. By default they start as in torchvision.
        arch: The library's name for the network, and after a dot for its weights, as in "resnet18.a1_in1k".
        pretrained: Whether to start from the library's weights, which it downloads once.
        weights: A .safetensors, .pt or .pth file with a `state_dict` to start from.
        freeze: Whether to keep the weights and BatchNorm's statistics fixed in training.
        norm: The kind of normalisation, which is "batch" by default. "group" replaces each BatchNorm with a GroupNorm
            of four channels a group. "group_ws" also standardises the convolutions' weights in each forward pass.

    Attributes:
        width: The length of a feature vector.
        architecture: The arguments that rebuild this backbone, which are saved with its weights.
        weights_hash: A hash of the weights that it was given, or None. A run does not continue with other weights.
    """

    fastest_loop = "graph"
    weights_hash: str | None = None
    _frozen = False
    _source: Sequence[str] = ()
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str = "cnn",
        *,
        channels: int = 3,
        size: int = 32,
        widths: Sequence[int] | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        init: str | None = None,
        arch: str | None = None,
        pretrained: bool | None = None,
        weights: str | os.PathLike[str] | None = None,
        freeze: bool | None = None,
        norm: str | None = None,
    ) -> None:
        super().__init__()
        check_choice("backbone", name, BACKBONES)
        if widths is not None:
            if name not in ("cnn", "mlp") or not widths:
                raise SetupError(f"backbone.widths={widths}: give one width or more, for cnn or mlp only.")
            for width in widths:
                check_count("backbone.widths", width)
        if init is not None:
            check_choice("backbone.init", init, ("conv_default",))
            if not name.startswith("resnet"):
                raise SetupError(
                    f"backbone.init={init} is for the ResNets. With backbone={name}, leave it out."
                )
        if (mean is None) != (std is None) or (std is not None and min(std) <= 0):
            raise SetupError(f"mean={mean}, std={std}: give both or neither, and a std above 0.")
        if pretrained and weights is not None:
            raise SetupError(
                "backbone.pretrained=true and backbone.weights both give the weights. Leave one out."
            )
        norm = None if norm == "batch" else norm
        if pretrained and norm is not None:
            raise SetupError(
                f"backbone.norm={norm} changes the layers that the pretrained weights were trained for. "
                "Leave it out, or set backbone.pretrained=false."
            )
        library = _published(name, arch, size, pretrained)
        state, exported = (None, {}) if weights is None else read_weights(weights)
        if weights is not None:
            check_norm(weights, norm)
        if mean is None and exported:
            mean, std = exported["mean"], exported["std"]
        elif mean is None and library:
            mean, std = library.mean, library.std
        if mean is not None and not {len(mean), len(std or ())} <= {1, 3 if library else channels}:
            raise SetupError(f"mean={mean}, std={std}: give one value for each channel.")
        self.architecture: dict[str, Any] = {
            "name": name,
            "channels": channels,
            "size": size,
            "widths": widths and list(widths),
            "mean": mean and list(mean),
            "std": std and list(std),
            **({"arch": arch} if arch else {}),
            **({"norm": norm} if norm else {}),
        }
        self.standardize = mean is not None
        if mean is not None:
            self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
            self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)
        if library:
            self.net, self._source = library.net, library.source
            self.width = measured_width(self.net, 3, size, f"backbone.arch={arch}")
        else:
            self.net, self.width = _network(name, channels, size, widths)
        if norm is not None:
            apply_norm(self.net, norm, f"backbone.arch={arch}" if arch else f"backbone={name}")
        for layer in self.net.modules() if init else ():
            if isinstance(layer, nn.Conv2d):
                layer.reset_parameters()
        if library and pretrained:
            self._start_from(_downloaded(library, arch), library, "The pretrained file")
        elif state is not None:
            self._start_from(state, library, f"backbone.weights={weights}")
        self.channels_last = name != "mlp"
        self.net.to(memory_format=torch.channels_last)
        if freeze:
            frozen(self)

    def _start_from(self, state: State, library: Published | None, label: str) -> None:
        self.weights_hash, heads = state_hash(state), library.heads if library else ("fc",)
        if library and misfit(self.net, state, heads):
            with suppress(Exception):  # they are another network's, which `load_whole` says
                state = library.converted(dict(state))
        load_whole(self.net, state, label, heads)

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self._frozen)

    def forward(self, images: Tensor) -> Tensor:
        """Return the features, of shape (batch, `width`).

        Args:
            images: A batch of shape (batch, channels, size, size), with values from 0 to 1.
        """
        if self._source:
            images = images.expand(-1, 3, -1, -1)
        if self.standardize:
            images = (images - self.mean).div_(self.std)
        if self.channels_last and not is_stacked(images):
            images = images.contiguous(memory_format=torch.channels_last)
        return self.net(images)


def measured_width(network: nn.Module, channels: int, size: int, label: str) -> int:
    """The length of a network's features, from a trial that changes nothing in it."""
    modes = [(layer, layer.training) for layer in network.modules()]
    try:
        with torch.no_grad(), seeding.seeded(0):
            network.eval()
            features = network(torch.zeros(2, channels, size, size))
    except Exception as error:  # a network may object in any way
        raise SetupError(
            f"{label} cannot take images of {channels} x {size} x {size} ({error}). "
            "Set data.size to a size that it takes."
        ) from error
    for layer, mode in modes:
        layer.training = mode
    if not isinstance(features, Tensor) or features.ndim != 2:
        raise SetupError(f"{label} does not give one vector of features for each image. Pool its output.")
    return features.shape[1]


def _published(name: str, arch: str | None, size: int, pretrained: bool | None) -> Published | None:
    if name not in LIBRARIES:
        if arch is not None or pretrained:
            raise SetupError(
                f"backbone={name} has no arch or pretrained weights. Use backbone=timm or torchvision."
            )
        return None
    if not arch:
        raise SetupError(f"backbone={name} needs backbone.arch, such as resnet18.")
    try:
        return LIBRARIES[name](arch, size)
    except SetupError:
        raise
    except Exception as error:  # the libraries raise many kinds
        raise SetupError(
            f"{name} cannot build backbone.arch={arch} for images of {size} px ({error}). Check its name and data.size."
        ) from error


def _downloaded(library: Published, arch: str | None) -> State:
    try:
        return library.download()
    except Exception as error:  # of the network, the disk or the library
        raise SetupError(
            f"The pretrained weights of {arch} cannot be had ({error}). Without a network, fetch them elsewhere and "
            "give backbone.weights=FILE instead of backbone.pretrained=true."
        ) from error


def main_path_convolutions(network: nn.Module) -> list[str]:
    """Names of the convolution kernels, without those on shortcuts. They are found by role, not by name.

    A block of your own names its shortcut by holding it in `downsample`, as torchvision's do, or `shortcut`.
    """
    shortcuts = {
        layer
        for block in network.modules()
        for role in ("downsample", "shortcut")
        if isinstance(getattr(block, role, None), nn.Module)
        for layer in getattr(block, role).modules()
    }
    return [
        f"{name}.weight".lstrip(".")
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d) and layer not in shortcuts
    ]


def _network(name: str, channels: int, size: int, widths: Sequence[int] | None) -> tuple[nn.Module, int]:
    if name == "cnn":
        return _cnn(channels, widths or (16, 32, 64, 128))
    if name == "mlp":
        return _dense([], channels * size * size, widths or (200, 200))
    if name == "lenet":
        return _plain(name, channels, size, kernel=5, filters=(64, 64), pooled=2, dense=(384, 192))
    if name == "convnet":
        return _plain(
            name, channels, size, kernel=3, filters=(32, 64, 64), pooled=2, dense=(64,), dropout=0.2
        )
    if name == "pfl_cnn":
        return _pfl_cnn(channels, size)
    return _resnet(name, channels, size)


def _cnn(channels: int, widths: Sequence[int]) -> tuple[nn.Module, int]:
    check_weights(f"backbone.widths={widths}", 9 * sum(map(math.prod, pairwise((channels, *widths)))))
    layers: list[nn.Module] = []
    for inputs, outputs in zip((channels, *widths), widths, strict=False):
        layers += [
            nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(inplace=True),
        ]
    return nn.Sequential(*layers, _GlobalMean()), widths[-1]


class _GlobalMean(nn.Module):
    """Average pooling whose backward pass, unlike AdaptiveAvgPool2d's, is deterministic on CUDA."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps.mean(dim=(2, 3))


def _dense(layers: list[nn.Module], inputs: int, widths: Sequence[int]) -> tuple[nn.Module, int]:
    check_weights(
        f"this data.size and backbone.widths={widths}", sum(map(math.prod, pairwise((inputs, *widths))))
    )
    layers = [*layers, nn.Flatten()]
    for before, after in zip((inputs, *widths), widths, strict=False):
        layers += [nn.Linear(before, after), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers), widths[-1]


def _plain(
    name: str,
    channels: int,
    size: int,
    *,
    kernel: int,
    filters: Sequence[int],
    pooled: int,
    dense: Sequence[int],
    dropout: float = 0.0,
) -> tuple[nn.Module, int]:
    """Unpadded convolutions, the first `pooled` of them followed by 2×2 max-pooling, then dense layers."""
    layers: list[nn.Module] = []
    side = size
    for index, (inputs, outputs) in enumerate(zip((channels, *filters), filters, strict=False)):
        layers += [nn.Conv2d(inputs, outputs, kernel), nn.ReLU(inplace=True)]
        side -= kernel - 1
        if index < pooled:
            layers.append(nn.MaxPool2d(2))
            side //= 2
        if dropout:
            layers.append(nn.Dropout(dropout))
    if side < 1:
        raise SetupError(f"Images of {size} px are too small for backbone={name}: use data.size=32.")
    return _dense(layers, filters[-1] * side * side, dense)


def _pfl_cnn(channels: int, size: int) -> tuple[nn.Module, int]:
    if size < 6:
        raise SetupError(f"Images of {size} px are too small for backbone=pfl_cnn: use data.size=32.")
    layers: list[nn.Module] = [nn.Conv2d(channels, 32, 3), nn.ReLU(inplace=True), nn.Conv2d(32, 64, 3)]
    layers += [nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout(0.25)]
    net, width = _dense(layers, 64 * ((size - 4) // 2) ** 2, (128,))
    for layer in net.children():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*net.children(), nn.Dropout(0.5)), width


def _resnet(name: str, channels: int, size: int) -> tuple[nn.Module, int]:
    net = ResNet(BasicBlock, [2, 2, 2, 2]) if name == "resnet18" else ResNet(Bottleneck, [3, 4, 6, 3])
    if size <= SMALL_IMAGE:
        net.conv1, net.maxpool = nn.Conv2d(channels, 64, 3, 1, 1, bias=False), nn.Identity()
    else:
        net.conv1 = nn.Conv2d(channels, 64, 7, 2, 3, bias=False)
    nn.init.kaiming_normal_(net.conv1.weight, mode="fan_out", nonlinearity="relu")
    width, net.fc = net.fc.in_features, nn.Identity()
    return net, width
