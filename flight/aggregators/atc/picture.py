"""The mixing matrix as a picture."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_TICKS = 20


def mixing_picture(matrix: np.ndarray, clients: Sequence[int], title: str) -> "Figure":
    from matplotlib.figure import Figure  # slow to import, and a run without a folder draws nothing

    figure = Figure(figsize=(5, 4.2))
    axes = figure.subplots()
    figure.colorbar(axes.imshow(matrix, cmap="Blues", vmin=0), label="share")
    ticks = range(0, len(clients), -(-len(clients) // MOST_TICKS))
    labels = [str(clients[tick]) for tick in ticks]
    axes.set_xticks(ticks, labels, fontsize=8)
    axes.set_yticks(ticks, labels, fontsize=8)
    axes.set(title=title, xlabel="update of client", ylabel="received by client")
    return figure
