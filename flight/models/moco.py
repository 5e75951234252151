"""Momentum Contrast (He et al., 2020; Chen et al., 2020)."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from flight.errors import check_choice, check_count, check_positive, check_range
from flight.errors.limits import check_weights
from flight.models.base import Augmentation, MakeOptimizer, SelfSupervised, follow
from flight.models.heads import Encoder, head_sizes, mlp_head, width_of
from flight.models.losses import moco_loss


class KeyQueue(nn.Module):
    """A ring of unit vectors, random at first."""

    keys: Tensor
    pointer: Tensor

    def __init__(self, length: int, width: int) -> None:
        super().__init__()
        self.register_buffer("keys", F.normalize(torch.randn(length, width), dim=1))
        self.register_buffer("pointer", torch.tensor(0))

    def push(self, keys: Tensor) -> None:
        """Write at the pointer, wrapping round. Of more keys than fit, the newest stay."""
        length = len(self.keys)
        unit = F.normalize(keys.detach().to(self.keys.dtype), dim=1)[-length:]
        # In place and without a scatter, so that a CUDA graph can replay it.
        source = (torch.arange(length, device=keys.device) - self.pointer - len(keys) + len(unit)) % length
        written = unit[source.clamp(max=len(unit) - 1)]
        self.keys.copy_(torch.where((source < len(unit))[:, None], written, self.keys))
        self.pointer.copy_((self.pointer + len(keys)) % length)


class MoCo(SelfSupervised):
    """Tells each image's key from a queue of earlier keys. Version 2 is `projector="mlp", temperature=0.2`.

    The queue stays with the client, and the key encoder restarts from the weights received in each visit.
    Batches are not shuffled across devices, as that does nothing on one.
    """

    fastest_loop = "graph"
    auxiliary_modules = ("target", "queue")

    def __init__(
        self,
        backbone: nn.Module,
        *,
        augment: Augmentation | None = None,
        optimizer: MakeOptimizer | None = None,
        projector: str = "linear",
        hidden: int | None = None,
        out: int | None = None,
        temperature: float = 0.07,
        momentum: float = 0.99,
        queue: int = 4096,
    ) -> None:
        check_choice("model.projector", projector, ("linear", "mlp"))
        check_positive("model.temperature", temperature)
        check_range("model.momentum", momentum, 0, 1)
        check_count("model.queue", queue)
        width = width_of(backbone)
        hidden, out = head_sizes(backbone, hidden, out, published=(width, 128))
        check_weights(f"model.queue={queue}", queue * out)
        head = nn.Linear(width, out) if projector == "linear" else mlp_head(width, hidden, out)
        super().__init__(Encoder(backbone, head), augment, optimizer)
        self.target = deepcopy(self.encoder).requires_grad_(False)
        self.queue = KeyQueue(queue, out)
        self.temperature = temperature
        self.momentum = momentum

    def on_weights_received(self, first: bool) -> None:
        self.target.load_state_dict(self.encoder.state_dict())

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        follow(self.target, self.encoder, self.momentum)
        k1, k2 = self.target(x1), self.target(x2)
        loss = moco_loss(self.encoder(x1), self.encoder(x2), k1, k2, self.queue.keys, self.temperature)
        self.queue.push(torch.cat([k1, k2]))
        return loss
