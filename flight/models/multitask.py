"""An image classifier for clients whose label sets differ, with the objectives that ATC assigns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from flight.core.logits import decisive
from flight.core.views import augmented
from flight.errors import SetupError, check_choice, check_count, check_positive, check_range
from flight.errors.limits import check_weights
from flight.models.base import Augmentation, ImageModel, MakeOptimizer
from flight.models.heads import head_sizes, mlp_head, width_of
from flight.models.losses import nt_xent_loss, simsiam_loss
from flight.models.optimizer import Optimizer


def contrast_head(width: int, dropout: float) -> nn.Sequential:
    """The head under ATC's contrastive loss (Dong et al., 2022)."""
    check_range("model.dropout", dropout, 0, 0.99)
    return nn.Sequential(
        nn.Dropout(dropout), nn.Linear(width, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, width)
    )


class MultiTask(ImageModel):
    """An image classifier for clients whose classes differ, with a shared backbone and a private linear head.

    It also has the label-free objectives that `ATC` assigns, each with a projector of its own.

    Args:
        backbone: The network that maps images to features. It needs an attribute `width`, the features' length.
        classes: The number of classes in this client's head. Its labels count from 0.
        task_name: The name of the client's task. Scores are also averaged over the clients that have the same one.
        augment: A function that makes one random view of a batch. It makes the views of SimCLR and SimSiam, and
            varies the images of the task.
        optimizer: A function from the parameters to an optimiser. By default it is `Optimizer()`, which is SGD.
        hidden: The hidden width of the projectors. By default it is 4096, or 256 on a backbone with fewer than 512
            features.
        out: Their output width. By default it is 2048, or 64 on such a backbone.
        temperature: The temperature of the SimCLR objective.
        dropout: The dropout rate in the head that feeds ATC's contrastive loss.
        label_sets: For a model of pooled data, the labels of each client that went into it. It is then scored as
            those clients are, on each set's images with a choice among that set's labels, and the scores are
            averaged.

    Attributes:
        objectives: The names of the label-free objectives, which are "simclr", "simsiam" and "rotation".
        objective: The one that it now trains on, which `ATC` sets. While it is None, it trains on its labels.
    """

    fastest_loop = "graph"
    compiled_methods = ("_loss",)
    objectives = ("simclr", "simsiam", "rotation")
    shared_modules: tuple[str, ...] = ("backbone",)
    assign_modules = ("projectors", "predictor")
    smallest_batch = 2

    def __init__(
        self,
        backbone: nn.Module,
        classes: int,
        *,
        task_name: str = "images",
        augment: Augmentation | None = None,
        optimizer: MakeOptimizer | None = None,
        hidden: int | None = None,
        out: int | None = None,
        temperature: float = 0.5,
        dropout: float = 0.1,
        label_sets: Sequence[Sequence[int]] | None = None,
    ) -> None:
        check_count("classes", classes)
        check_weights(f"classes={classes}", width_of(backbone) * classes)
        check_positive("model.temperature", temperature)
        super().__init__(augment, optimizer or Optimizer())
        width, (hidden, out) = width_of(backbone), head_sizes(backbone, hidden, out)
        self.backbone = backbone
        self.projectors = nn.ModuleDict(
            {
                "simclr": mlp_head(width, hidden, out),
                "simsiam": mlp_head(width, hidden, out),
                "rotation": nn.Linear(width, 4),
            }
        )
        self.predictor = mlp_head(out, hidden, out)
        self.contrast_head = contrast_head(width, dropout)
        # Last, so that under one seed all that comes before starts alike whatever the number of classes.
        self.head = nn.Linear(width, classes)
        self.classes = classes
        self.task_name = task_name
        self.temperature = temperature
        self.label_sets = [list(labels) for labels in label_sets or [range(classes)]]
        self.objective: str | None = None

    def encode(self, images: Tensor) -> Tensor:
        """Return the backbone's features, of shape (batch, width).

        Args:
            images: A batch of shape (batch, channels, height, width), with values from 0 to 1.
        """
        return self.backbone(images)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of this client's head, of shape (batch, classes).

        Args:
            images: A batch of shape (batch, channels, height, width), with values from 0 to 1.
        """
        return self.head(self.backbone(images))

    def probe_inputs(self, batch: Any) -> Tensor:
        """Return a batch's images. `ATC` calls it once, to blend its synthetic probe set from the clients' inputs.

        Args:
            batch: A pair of (images, labels) from the client's training data.
        """
        return batch[0]

    def represent(self, images: Tensor) -> Tensor:
        """Return the vectors that `ATC` compares between clients in its Contrast stage, of shape (items, width).

        Args:
            images: Items of the probe set.
        """
        return self.contrast_head(self.backbone(images))

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        images, labels = batch
        loss = self._loss(images, labels)
        self.log("train/loss", loss, batch_size=len(images))
        return loss

    def _loss(self, images: Tensor, labels: Tensor) -> Tensor:
        if self.objective is None:
            return F.cross_entropy(self(augmented(self.augment, images)), labels)
        check_choice("objective", self.objective, self.objectives)
        return self._rotation(images) if self.objective == "rotation" else self._two_views(images)

    def _rotation(self, images: Tensor) -> Tensor:
        """Tell by how many quarter turns each image was rotated (Gidaris et al., 2018)."""
        if images.shape[2] != images.shape[3]:
            raise SetupError(
                f"rotation needs square images, and these are {images.shape[2]} by {images.shape[3]}. "
                "Resize them, or leave it out of aggregator.objectives."
            )
        turned = torch.cat([images.rot90(turns, dims=(2, 3)) for turns in range(4)])
        turns = torch.arange(4, device=images.device).repeat_interleave(len(images))
        return F.cross_entropy(self.projectors["rotation"](self.backbone(turned)), turns)

    def _two_views(self, images: Tensor) -> Tensor:
        if self.augment is None:
            raise SetupError(
                f"{self.objective} needs two views of each image: pass augment=flight.data.Augment()."
            )
        x1, x2 = augmented(self.augment, images), augmented(self.augment, images)
        if self.objective == "simclr":
            z1, z2 = self.projectors["simclr"](self.backbone(torch.cat([x1, x2]))).chunk(2)
            return nt_xent_loss(z1, z2, self.temperature)
        z1, z2 = (self.projectors["simsiam"](self.backbone(view)) for view in (x1, x2))
        return simsiam_loss(self.predictor(z1), self.predictor(z2), z1, z2)

    def on_test_epoch_start(self) -> None:
        self._tested: list[tuple[Tensor, Tensor]] = []

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._tested.append((self(batch[0]).float().cpu(), batch[1].cpu()))

    def on_test_epoch_end(self) -> None:
        logits, labels = (torch.cat(column) for column in zip(*self._tested, strict=True))
        if len(odd := labels[(labels < 0) | (labels >= self.classes)]):
            raise SetupError(
                f"The scored data have the label {int(odd[0])}, and this head has {self.classes} classes. "
                "Give each client its own data in client_test_data, with labels that count from 0."
            )
        scores = []
        for allowed in map(torch.tensor, self.label_sets):
            rows, targets = (labels[:, None] == allowed).nonzero(as_tuple=True)
            if not len(rows):  # as a client without such data is left out of the mean
                continue
            chosen = logits[rows][:, allowed]
            right = (chosen.argmax(1) == targets).double().mean() if decisive(chosen) else torch.nan
            scores.append([100 * right, F.cross_entropy(chosen, targets)])
        top1, loss = torch.tensor(scores, dtype=torch.float64).mean(dim=0).tolist()
        self.log("top1", top1)
        self.log("loss", loss)
