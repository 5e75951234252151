"""The optimiser of the built-in models."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from flight.errors import check_choice, check_positive, check_range


@dataclass(frozen=True)
class Optimizer:
    """The settings of a built-in model's optimiser.

    Called with a module's parameters, it builds the optimiser over those that need a gradient.

    Args:
        name: The kind of optimiser: "sgd", "adam" or "adamw".
        lr: The learning rate, before any schedule scales it.
        momentum: The momentum of SGD. The other two ignore it.
        weight_decay: The weight decay of all trained parameters.
    """

    name: str = "sgd"
    lr: float = 0.032
    momentum: float = 0.9
    weight_decay: float = 5e-4

    def __post_init__(self) -> None:
        check_choice("local.optimizer", self.name, ("sgd", "adam", "adamw"))
        check_positive("local.lr", self.lr)
        check_range("local.momentum", self.momentum, 0, 0.9999)
        check_range("local.weight_decay", self.weight_decay, 0)

    def __call__(self, parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
        """Build the optimiser.

        Args:
            parameters: A module's parameters. Those that need no gradient are left out.
        """
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        if self.name == "sgd":
            return torch.optim.SGD(trained, self.lr, momentum=self.momentum, weight_decay=self.weight_decay)
        kind = torch.optim.Adam if self.name == "adam" else torch.optim.AdamW
        # On CUDA, fused optimisers unscale fp16 gradients too late for client rules and for clipping.
        return kind(trained, self.lr, weight_decay=self.weight_decay, fused=trained[0].is_cpu or None)
