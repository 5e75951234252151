"""GroupNorm in place of BatchNorm, and standardised convolutions, as in MocoSFL (Li et al., 2023).

An exported loader holds a copy of the parts that `source_of` lists, so those may use only `torch` and `nn`.
"""

import inspect

import torch
from torch import nn

from flight.errors import SetupError, check_choice

NORMS = ("batch", "group", "group_ws")


def standardize_weight(weight: torch.Tensor) -> torch.Tensor:
    """Return a layer's weight with each filter standardised, as `Backbone(norm="group_ws")` uses it.

    Each filter has its mean subtracted, and is divided by its unbiased standard deviation plus 1e-5.

    Args:
        weight: A tensor of shape (filters, ...), with two values or more in each filter.
    """
    if weight.ndim < 2 or weight.shape[1:].numel() < 2:
        raise SetupError(
            f"standardize_weight got the shape {tuple(weight.shape)}: give filters of two values or more, one a row."
        )
    return _standardized(weight)


def _standardized(weight: torch.Tensor) -> torch.Tensor:
    wide, within = weight.to(torch.promote_types(weight.dtype, torch.float32)), tuple(range(1, weight.ndim))
    return (wide - wide.mean(within, keepdim=True)) / (wide.std(within, keepdim=True) + 1e-5)


class StandardizedConv2d(nn.Conv2d):
    """Holds raw weights, and standardises them in each forward pass."""

    pads_to_fit = False  # as timm's Conv2dSame does

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        if self.pads_to_fit:
            pads: list[int] = []
            for axis in (-1, -2):
                span = (self.kernel_size[axis] - 1) * self.dilation[axis] + 1
                lacking = max(span - 1 - (maps.shape[axis] - 1) % self.stride[axis], 0)
                pads += [lacking // 2, lacking - lacking // 2]
            maps = nn.functional.pad(maps, pads)
        return self._conv_forward(maps, _standardized(self.weight).to(self.weight.dtype), self.bias)


class ActivatedGroupNorm(nn.GroupNorm):
    """For timm's BatchNorm, which holds the dropout and the activation that follow it."""

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        maps = super().forward(maps)
        for layer in self.children():
            maps = layer(maps)
        return maps


def convert(network: nn.Module, norm: str) -> None:
    """Change the layers in place. Groups have four channels, or the next number that divides them evenly."""
    for path, layer in list(network.named_modules(remove_duplicate=False)):
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            channels, following = layer.num_features, dict(layer.named_children())
            groups = max(count for count in range(1, max(channels // 4, 1) + 1) if channels % count == 0)
            grouped = (ActivatedGroupNorm if following else nn.GroupNorm)(groups, channels)
            if layer.affine:  # some networks start a block's last scale at zero
                grouped.weight, grouped.bias = layer.weight, layer.bias
            for name, child in following.items():
                grouped.add_module(name, child)
            network.set_submodule(path, grouped)
        elif norm == "group_ws" and isinstance(layer, nn.Conv2d) and layer.weight[0].numel() > 1:
            if type(layer).__name__ == "Conv2dSame":
                vars(layer)["pads_to_fit"] = True
            layer.__class__ = StandardizedConv2d


def apply_norm(network: nn.Module, norm: str, label: str) -> None:
    """`convert`, or refuse a network that it would not serve. `label` names the backbone."""
    check_choice("backbone.norm", norm, NORMS)
    if not any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in network.modules()):
        raise SetupError(f"backbone.norm={norm} replaces BatchNorm, and {label} has none. Leave it out.")
    kinds = {type(layer).__name__ for layer in network.modules() if isinstance(layer, nn.Conv2d)}
    if norm == "group_ws" and (odd := sorted(kinds - {"Conv2d", "Conv2dSame"})):
        raise SetupError(
            f"backbone.norm=group_ws cannot standardise the {odd[0]} of {label}. Use backbone.norm=group."
        )
    convert(network, norm)


def source_of(norm: str) -> list[str]:
    """Lines of code that convert `model` without flight."""
    parts = (_standardized, StandardizedConv2d, ActivatedGroupNorm, convert)
    code = "\n".join(inspect.getsource(part) for part in parts)
    return ["import torch", "", *code.splitlines(), "", f"convert(model, {norm!r})"]
