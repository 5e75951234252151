"""A run's confusion matrices, as W&B shows them."""

import json
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from flight.runfolder import layout

MOST_CLASSES = 100  # with more, the matrix stays in the run folder
MOST_NAMED = 25
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def confusion_summary(folder: Path) -> dict[str, Any]:
    """For each set that pools sites or clients: a picture, the counts, and each class's recall."""
    import wandb
    from PIL import Image

    path, values = folder / layout.CONFUSION, {}
    for key, entry in json.loads(path.read_bytes())["sets"].items() if path.exists() else ():
        if "site" not in key.split("/") and len(entry["classes"]) <= MOST_CLASSES:
            values[f"confusion/{key}"] = wandb.Image(Image.open(picture(key, entry)))
            values[f"confusion_counts/{key}"] = entry["matrix"]
            values[f"class_recall/{key}"] = dict(zip(entry["classes"], entry["recall"], strict=True))
    return values


def picture(key: str, entry: dict[str, Any]) -> BytesIO:
    """A PNG in which each cell is shaded by its share of the row, so that rare classes show."""
    from matplotlib.figure import Figure

    counts, names = np.array(entry["matrix"]), [name[:24] for name in entry["classes"]]
    shares, side = counts / counts.sum(axis=1, keepdims=True).clip(min=1), min(3.5 + 0.45 * len(names), 12)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted class", ylabel="true class (recall)")
    axes.set_title(key, **_PLAIN)
    if len(names) <= MOST_NAMED:
        recalls = ("absent" if recall is None else f"{recall:.1f}%" for recall in entry["recall"])
        rows = [f"{name} ({recall})" for name, recall in zip(names, recalls, strict=True)]
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor", **_PLAIN)
        axes.set_yticks(range(len(names)), rows, **_PLAIN)
        for row, column in np.argwhere(counts):
            ink = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=ink, size=8)
    figure.savefig(content := BytesIO(), format="png")
    return content
