"""Projectors and predictors, and the encoder that joins a backbone to its projector."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from flight.core.contracts import HasWidth, offers
from flight.errors import SetupError, check_count
from flight.errors.limits import check_weights

SMALL_HEADS = (256, 64)
PUBLISHED_HEADS = (4096, 2048)


def mlp_head(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.ReLU(inplace=True), nn.Linear(hidden, outputs)
    )


def plain_head(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """An `mlp_head` without normalisation."""
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(inplace=True), nn.Linear(hidden, outputs))


def deep_head(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """An `mlp_head` with a second hidden layer."""
    check_weights(f"model.hidden={hidden}", hidden * hidden)
    first = nn.Linear(inputs, hidden), nn.BatchNorm1d(hidden), nn.ReLU(inplace=True)
    return nn.Sequential(*first, *mlp_head(hidden, hidden, outputs))


def rebuilt_head(kinds: Sequence[str], tensors: Mapping[str, Tensor]) -> nn.Sequential:
    """An untrained head from the names of its layers' classes, in the sizes of its `state_dict`."""
    head = nn.Sequential()
    for place, kind in enumerate(kinds):
        weight, means = tensors.get(f"{place}.weight"), tensors.get(f"{place}.running_mean")
        if kind == "Linear" and weight is not None:
            head.append(nn.Linear(weight.shape[1], len(weight), bias=f"{place}.bias" in tensors))
        elif kind == "BatchNorm1d" and means is not None:
            head.append(nn.BatchNorm1d(len(means), affine=weight is not None))
        elif kind == "ReLU":
            head.append(nn.ReLU())
        else:
            raise SetupError(f"The saved projector's {kind} is not one of flight's. Use layer=backbone.")
    return head


def width_of(backbone: nn.Module) -> int:
    width = backbone.width if offers(backbone, HasWidth) else None
    if not isinstance(width, int):
        raise SetupError(f"Give {type(backbone).__name__} an attribute `width`: the length of its features.")
    return width


def head_sizes(
    backbone: nn.Module, hidden: int | None, out: int | None, published: tuple[int, int] = PUBLISHED_HEADS
) -> tuple[int, int]:
    """The sizes asked for, else the published ones for a backbone as wide as a ResNet, else small ones."""
    default = published if width_of(backbone) >= 512 else SMALL_HEADS
    sizes = (default[0] if hidden is None else hidden, default[1] if out is None else out)
    check_count("model.hidden", sizes[0])
    check_count("model.out", sizes[1])
    check_weights(
        f"model.hidden={sizes[0]} and model.out={sizes[1]}", (width_of(backbone) + sizes[1]) * sizes[0]
    )
    return sizes


class Encoder(nn.Module):
    def __init__(self, backbone: nn.Module, projector: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone
        self.projector = projector

    def forward(self, images: Tensor) -> Tensor:
        return self.projector(self.backbone(images))
