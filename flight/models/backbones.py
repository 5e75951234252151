"""Networks from images in [0, 1] to feature vectors."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from flight.core.tracing import is_stacked
from flight.errors import SetupError, check_choice, check_count
from flight.errors.limits import check_weights

BACKBONES = ("cnn", "mlp", "resnet18", "resnet50", "lenet", "convnet", "pfl_cnn")
SMALL_IMAGE = 64  # up to this many pixels a side, a ResNet has a 3×3 stem and no max-pool


class Backbone(nn.Module):
    """Maps (batch, channels, size, size) to (batch, `width`).

    Args:
        name: "cnn" is four 3×3 convolutions of stride 2 with BatchNorm; "mlp" is dense layers; "resnet18" and
            "resnet50" are torchvision's. "lenet" is the CIFAR network of FedDyn (Acar et al., 2021),
            "convnet" that of clustered sampling (Fraboni et al., 2021), and "pfl_cnn" that of pfl-research.
        widths: Layer widths of "cnn" (16, 32, 64, 128) or "mlp" (200, 200).
        mean: Subtracted from each channel first.
        std: Divides each channel next.
        init: "conv_default" starts a ResNet's kernels as `nn.Conv2d` does, instead of as torchvision does.
    """

    fastest_loop = "graph"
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
        #: The arguments that rebuild this backbone; saved with its weights.
        self.architecture: dict[str, Any] = {
            "name": name,
            "channels": channels,
            "size": size,
            "widths": widths and list(widths),
            "mean": mean and list(mean),
            "std": std and list(std),
        }
        self.standardize = mean is not None
        if mean is not None:
            self.register_buffer("mean", torch.tensor(mean).view(-1, 1, 1), persistent=False)
            self.register_buffer("std", torch.tensor(std).view(-1, 1, 1), persistent=False)
        self.net, self.width = _network(name, channels, size, widths)
        for layer in self.net.modules() if init else ():
            if isinstance(layer, nn.Conv2d):
                layer.reset_parameters()
        self.channels_last = name != "mlp"
        self.net.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        if self.standardize:
            images = (images - self.mean).div_(self.std)
        if self.channels_last and not is_stacked(images):
            images = images.contiguous(memory_format=torch.channels_last)
        return self.net(images)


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
