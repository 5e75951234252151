"""Semi-supervised evaluation: training a backbone and a new head on a few labelled images."""

from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from flight.core import seeding
from flight.core.batches import fetcher, in_order, place, to_device
from flight.data import ImageSet
from flight.errors import RunError, SetupError, check_choice, check_count, check_positive
from flight.errors.types import typed
from flight.evaluation.features import BATCH
from flight.models.heads import PUBLISHED_HEADS, mlp_head, width_of

__all__ = ["finetune"]


@typed
def finetune(
    backbone: nn.Module,
    labelled: ImageSet,
    *,
    epochs: int = 100,
    batch_size: int = 128,
    lr: float = 1e-3,
    head: str = "linear",
    frozen: bool = False,
    seed: int = 0,
    device: torch.device = seeding.CPU,
) -> nn.Sequential:
    """Train a copy of a backbone and a new head on a few labelled images, as Zhuang et al. (2022) do.

    It trains with Adam, and does not augment the images.

    Args:
        backbone: The network that maps images to features, which is not changed. It needs an attribute `width`.
        labelled: The training images, of which there must be two or more, each with a label.
        epochs: The number of passes over them.
        batch_size: The number of images in a batch.
        lr: The learning rate.
        head: The kind of head: "linear" or "mlp".
        frozen: Whether the backbone keeps its weights and BatchNorm's statistics, so that only the head learns.
        seed: The seed of the head's first weights and of the shuffling.
        device: The device to train on, where the result stays.

    Returns:
        The trained backbone and head after the last epoch, as one module in evaluation mode that returns logits.
    """
    check_count("epochs", epochs)
    check_count("batch_size", batch_size, least=2)
    check_positive("lr", lr)
    check_choice("head", head, ("linear", "mlp"))
    if len(labelled) < 2 or not labelled.labelled:
        raise SetupError("Fine-tuning needs two images or more, each with a label. Raise fraction.")
    width, classes = width_of(backbone), int(labelled.labels.max()) + 1
    fetch = fetcher(place(labelled, device))
    with seeding.seeded(seeding.derive(seed, "finetune"), device), torch.enable_grad():
        top = nn.Linear(width, classes) if head == "linear" else mlp_head(width, PUBLISHED_HEADS[0], classes)
        model = nn.Sequential(deepcopy(backbone), top).to(device).train()
        model[0].requires_grad_(not frozen).train(not frozen)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = torch.optim.Adam(trained, lr, fused=device.type != "mps")
        for _ in range(epochs):
            for rows in torch.randperm(len(labelled)).split(batch_size):
                if len(rows) > 1:  # BatchNorm cannot train on one image
                    images, labels = to_device(fetch(rows), device)
                    optimizer.zero_grad()
                    F.cross_entropy(model(images), labels).backward()
                    optimizer.step()
    return model.eval()


def classify(model: nn.Module, images: ImageSet, device: torch.device = seeding.CPU) -> Tensor:
    """The most likely label of each image."""
    return logits_of(model, images, device).argmax(dim=1)


@torch.no_grad()
def logits_of(model: nn.Module, images: ImageSet, device: torch.device) -> Tensor:
    logits = torch.cat([model(batch[0]) for batch, _ in in_order(images, BATCH, device)])
    if not logits.isfinite().all():
        raise RunError("Fine-tuning diverged: the outputs are not finite. Lower lr.")
    return logits
