"""Figures of a partition and of augmented pairs. They use no pyplot, so they need no display."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from matplotlib.axis import Axis
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from flight.core.batches import fetcher
from flight.core.seeding import derive, rng, seeded
from flight.core.views import augmented
from flight.data.checks import printable
from flight.data.images import ImageSet
from flight.data.partitions.dealing import Partition
from flight.errors import SetupError, check_count
from flight.errors.types import typed

__all__ = ["pairs_figure", "partition_figure"]

MOST_TICKS = 25
MOST_NUMBERED_CELLS = 300
LONGEST_NAME = 24
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


@typed
def partition_figure(partition: Partition) -> Figure:
    """Return a Matplotlib figure of each client's training images: by class as a heat map, and in all as a bar.

    Args:
        partition: What `flight.data.partition` returned.
    """
    sizes, counts, classes = np.array(partition.sizes), partition.counts, list(partition.classes)
    if (unlabelled := sizes - counts.sum(axis=1)).any():
        counts, classes = np.column_stack([counts, unlabelled]), [*classes, "(no label)"]
    clients, columns = counts.shape
    # Beyond a client for each row of pixels, clients would be blended or dropped, so the figure grows.
    height = max(min(2.2 + 0.3 * clients, 8.5), min(2 + clients / 140, 30))
    figure = Figure(figsize=(min(5 + 0.5 * columns, 12), height), dpi=150, layout="constrained")
    table, totals = figure.subplots(1, 2, sharey=True, width_ratios=[min(columns, 5), 1])
    figure.suptitle(f"{sizes.sum():,} training images on {clients:,} client{'s' * (clients != 1)}")

    # The square root keeps a few images visible beside thousands. An empty cell stays white.
    scale = PowerNorm(0.5, vmin=0, vmax=counts.max())
    shown = np.ma.masked_equal(counts, 0)
    cells = table.imshow(shown, cmap="viridis_r", norm=scale, aspect="auto", interpolation="nearest")
    if counts.size <= MOST_NUMBERED_CELLS and max(counts.shape) <= 20:
        for row, column in np.argwhere(counts):
            ink = "white" if counts[row, column] > counts.max() / 5 else "black"
            table.text(column, row, str(counts[row, column]), ha="center", va="center", color=ink, size=8)
    else:
        figure.colorbar(cells, ax=totals, label="images of a class", ticks=MaxNLocator(integer=True))
    _name_ticks(table.xaxis, classes, rotation=45, ha="right", rotation_mode="anchor")
    _name_ticks(table.yaxis, partition.names)
    table.set(xlabel="class", ylabel="client")

    if clients <= MOST_TICKS:
        totals.barh(np.arange(clients), sizes, color="0.55")
    else:
        totals.stairs(sizes, np.arange(clients + 1) - 0.5, orientation="horizontal", fill=True, color="0.55")
    totals.xaxis.set_major_locator(MaxNLocator(2, integer=True))
    totals.set(xlabel="images", ylim=(clients - 0.5, -0.5))
    totals.spines[["top", "right"]].set_visible(False)
    return figure


@typed
def pairs_figure(images: ImageSet, augment: Callable[..., Any], seed: int, count: int = 10) -> Figure:
    """Return a Matplotlib figure of a few images, each above two of its augmented views.

    Args:
        images: The set from which the images are chosen.
        augment: The function that makes one random view of a batch.
        seed: The seed of the choice and of the views. The global generators are left as they were.
        count: The number of images to show.
    """
    check_count("count", count)
    if not len(images):
        raise SetupError("There are no images to show.")
    chosen = rng(seed, "pairs picture").choice(len(images), min(count, len(images)), replace=False)
    originals = fetcher(images)(torch.from_numpy(chosen))[0].cpu()
    with seeded(derive(seed, "pairs picture")):
        rows = {
            "image": originals,
            "view 1": augmented(augment, originals),
            "view 2": augmented(augment, originals),
        }
    figure = Figure(figsize=(0.4 + 1.1 * len(chosen), 3.4), dpi=150, layout="constrained")
    grid = figure.subplots(len(rows), len(chosen), squeeze=False)
    for panels, (name, batch) in zip(grid, rows.items(), strict=True):
        panels[0].set_ylabel(name)
        for panel, image in zip(panels, batch, strict=True):
            panel.imshow(image.expand(3, -1, -1).permute(1, 2, 0).numpy())
            panel.set(xticks=[], yticks=[])
    return figure


def _name_ticks(axis: Axis, names: list[str], **style: Any) -> None:
    places = range(0, len(names), -(-len(names) // MOST_TICKS))
    axis.set_ticks(places, [_short(printable(names[place])) for place in places], **_PLAIN, **style)


def _short(name: str) -> str:
    half = LONGEST_NAME // 2
    return name if len(name) <= LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"
