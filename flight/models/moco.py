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
    """Momentum Contrast (He et al., 2020), which tells an image's other view from a queue of earlier images.

    A slowly moving copy of the encoder, the key encoder, embeds the other view, and those embeddings are the keys.
    The queue of keys stays with the client, and the key encoder restarts from the weights received in each visit.
    Batches are not shuffled across devices, as that does nothing on one. For version 2, give `projector="mlp",
    temperature=0.2`.

    Args:
        backbone: The network that maps images to features. It needs an attribute `width`, the features' length.
        augment: A function that makes one random view of a batch of images, such as `flight.data.Augment()`, or a
            torchvision transform. Without it, each item of the data must be `((view 1, view 2), label)`.
        optimizer: A function from the parameters to an optimiser. By default it is `Optimizer()`, which is SGD.
        projector: The kind of network on top of the backbone: "linear" or "mlp".
        hidden: The hidden width of an "mlp" projector. By default it is the backbone's width, or 256 on a backbone
            with fewer than 512 features.
        out: The projector's output width. By default it is 128, or 64 on such a backbone.
        temperature: The temperature that divides the cosines in the loss.
        momentum: The share of itself that the key encoder keeps before each forward pass.
        queue: The number of keys in the queue. Keep it below a client's number of images.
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
        """Called at the start of each visit, to copy the encoder that was received into the key encoder.

        Args:
            first: Whether this is the client's first visit, which makes no difference here.
        """
        self.target.load_state_dict(self.encoder.state_dict())

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        follow(self.target, self.encoder, self.momentum)
        k1, k2 = self.target(x1), self.target(x2)
        loss = moco_loss(self.encoder(x1), self.encoder(x2), k1, k2, self.queue.keys, self.temperature)
        self.queue.push(torch.cat([k1, k2]))
        return loss
