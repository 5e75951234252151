"""Bootstrap Your Own Latent (Grill et al., 2020) and the ablations of Zhuang et al. (2022)."""

from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from flight.errors import check_choice, check_range
from flight.errors.limits import check_weights
from flight.models.base import Augmentation, MakeOptimizer, SelfSupervised, follow
from flight.models.heads import Encoder, head_sizes, mlp_head, width_of
from flight.models.losses import byol_loss


class BYOL(SelfSupervised):
    """Bootstrap Your Own Latent (Grill et al., 2020), which learns to predict a slowly moving copy of itself.

    The online encoder is a backbone and a small network on top, the projector. A predictor maps its output for one
    view of an image to the output of the copy, the target encoder, for another view. The target stays with the
    client, unless an update rule aggregates it.

    Args:
        backbone: The network that maps images to features. It needs an attribute `width`, the features' length.
        augment: A function that makes one random view of a batch of images, such as `flight.data.Augment()`, or a
            torchvision transform. Without it, each item of the data must be `((view 1, view 2), label)`.
        optimizer: A function from the parameters to an optimiser. By default it is `Optimizer()`, which is SGD.
        hidden: The hidden width of the projector and the predictor. By default it is 4096, or 256 on a backbone with
            fewer than 512 features.
        out: Their output width. By default it is 2048, or 64 on such a backbone.
        predictor: The kind of predictor: "mlp", "linear" or "none".
        stop_gradient: Whether the target is kept from the gradient. If false, the optimiser trains it too.
        ema: Whether the target moves towards the online encoder after each optimiser step.
        momentum: The share of itself that the target keeps in each such move.
    """

    fastest_loop = "graph"
    scratch_attributes = ("_followed",)

    def __init__(
        self,
        backbone: nn.Module,
        *,
        augment: Augmentation | None = None,
        optimizer: MakeOptimizer | None = None,
        hidden: int | None = None,
        out: int | None = None,
        predictor: str = "mlp",
        stop_gradient: bool = True,
        ema: bool = True,
        momentum: float = 0.99,
    ) -> None:
        check_choice("model.predictor", predictor, ("mlp", "linear", "none"))
        check_range("model.momentum", momentum, 0, 1)
        hidden, out = head_sizes(backbone, hidden, out)
        check_weights(f"model.out={out}", out * out * (predictor == "linear"))
        super().__init__(Encoder(backbone, mlp_head(width_of(backbone), hidden, out)), augment, optimizer)
        self.predictor: nn.Module | None = None
        if predictor != "none":
            self.predictor = mlp_head(out, hidden, out) if predictor == "mlp" else nn.Linear(out, out)
        self.target = deepcopy(self.encoder).requires_grad_(not stop_gradient)
        self.stop_gradient = stop_gradient
        self.ema = ema
        self.momentum = momentum
        self.target_is_shared = False
        self._followed = 0

    @property
    def auxiliary_modules(self) -> tuple[str, ...]:
        """The layers that stay with the client and serve training alone: the target, unless it is aggregated."""
        return () if self.target_is_shared else ("target",)

    @property
    def evaluated_encoder(self) -> Encoder:
        return self.target if self.target_is_shared else self.encoder

    def on_weights_received(self, first: bool) -> None:
        """Called at the start of each visit. In a client's first, it copies the online encoder into the target.

        Args:
            first: Whether this is the client's first visit.
        """
        if first:
            self.target.load_state_dict(self.encoder.state_dict())

    def loss(self, x1: Tensor, x2: Tensor) -> Tensor:
        p1, p2 = self.encoder(x1), self.encoder(x2)
        if self.predictor is not None:
            p1, p2 = self.predictor(p1), self.predictor(p2)
        return byol_loss(p1, p2, self.target(x1), self.target(x2), stop_gradient=self.stop_gradient)

    def on_train_start(self) -> None:
        self._followed = self.global_step

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._followed = self.global_step  # replayed steps may have come in between

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self.ema and self.global_step != self._followed:  # not every batch ends in a step
            follow(self.target, self.encoder, self.momentum)
            self._followed = self.global_step
