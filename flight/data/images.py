"""Sets of images that share their pixels and serve whole batches."""

import copy
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.utils.data import Dataset

from flight.core.batches import fetcher
from flight.core.readers import reads_as, speaks_for
from flight.data.pixels import BLOCK_BYTES, Pixels
from flight.errors import SetupError

UNLABELLED = -1
LAYOUT_DOUBT = "layout_doubt"
Integers = Tensor | np.ndarray | Sequence[int]
# Dividing by a tensor spares wrapping a number in one at each batch, and its type fixes the result's.
_WHITE = torch.tensor(255.0, dtype=torch.float32, device="cpu")


class ImageSet(Dataset[tuple[Tensor, int]]):
    """Images of one size with their labels, where -1 means unlabelled.

    `pixels` is uint8, (images, channels, height, width). `rows` chooses among them, and `labels` has
    one entry for each chosen image. A memory-mapped set is pickled by its path.

    A subclass may override `__getitem__`, `get_batch` or both. Its subsets then read through it. `labels`,
    `statistics` and `fingerprint` go on describing what is stored.
    """

    gives_tensors = True  # so a long `get_batch` can be cut into shorter ones

    def __init__(
        self,
        pixels: Tensor | np.ndarray | Pixels,
        labels: Integers | None = None,
        rows: Integers | None = None,
    ) -> None:
        if not isinstance(pixels, Pixels):
            pixels = Pixels(torch.as_tensor(pixels).cpu().contiguous())
        stored = pixels.tensor
        if stored.dtype != torch.uint8 or stored.ndim != 4:
            raise SetupError(
                f"Pixels are {stored.dtype} of shape {tuple(stored.shape)}: "
                "give uint8 of shape (images, channels, height, width)."
            )
        if stored.shape[3] in (1, 3, 4) and stored.shape[1] > 4:
            raise SetupError(
                f"Pixels of shape {tuple(stored.shape)} have their channels last: give (images, channels, "
                "height, width), as NumPy's pixels.transpose(0, 3, 1, 2) does."
            )
        self._pixels = pixels
        self._rows = torch.arange(len(stored)) if rows is None else _integers(rows, "Rows")
        self._hold(self._rows, torch.full_like(self._rows, UNLABELLED) if labels is None else labels)

    def _hold(self, rows: Tensor, labels: Integers) -> None:
        checked = _integers(labels, "Labels")
        if len(checked) != len(rows):
            raise SetupError(f"{len(checked)} labels for {len(rows)} images: give one for each.")
        self._rows, self._stored_labels = rows, checked
        self._placed = (self._pixels.tensor, rows, checked)

    def __len__(self) -> int:
        return self._rows.shape[0]

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self._pixels.tensor[int(self._rows[index])] / _WHITE, int(self.labels[index])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_placed"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._placed = (self._pixels.tensor, self._rows, self._stored_labels)

    def __repr__(self) -> str:
        return f"ImageSet({len(self)} images of {'x'.join(map(str, self.shape))})"

    @property
    def shape(self) -> tuple[int, int, int]:
        """Channels, height and width of one image."""
        _, channels, height, width = self._pixels.tensor.shape
        return channels, height, width

    @property
    def labels(self) -> Tensor:
        return self._stored_labels

    @labels.setter
    def labels(self, labels: Integers) -> None:
        self._hold(self._rows, labels)

    @property
    def rows(self) -> Tensor:
        """Where each image lies among the shared pixels."""
        return self._rows

    @property
    def labelled(self) -> bool:
        """Whether every image has a label."""
        return bool((self.labels >= 0).all())

    @property
    def device(self) -> torch.device:
        """Where `get_batch` puts its result. `labels` and single items are always on the CPU."""
        return self._placed[0].device

    def get_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Fresh float32 images (batch, channels, height, width) in [0, 1], and their int64 labels."""
        pixels, rows, labels = self._placed
        if not (indices.is_cpu and rows.is_cpu):
            indices = indices.to(rows.device, non_blocking=rows.is_cuda)
        images = pixels.index_select(0, rows.index_select(0, indices)).float()
        return images.div_(_WHITE), labels.index_select(0, indices)

    def subset(self, indices: Integers) -> "ImageSet":
        """The images at `indices`, in that order, without a copy of their pixels."""
        chosen = _integers(indices, "Indices")
        if not reads_as(self, ImageSet):
            return _Part(self, chosen)
        part = copy.copy(self)
        part._hold(self._rows[chosen], self.labels[chosen])
        return part.to(self.device)

    def shares_pixels(self, other: "ImageSet") -> bool:
        return self._pixels is other._pixels

    @staticmethod
    def joined(sets: "Sequence[ImageSet]") -> "ImageSet":
        """Sets that share their pixels, one after another."""
        labels, rows = torch.cat([part.labels for part in sets]), torch.cat([part.rows for part in sets])
        return ImageSet(sets[0]._pixels, labels, rows)

    def relabelled(self, labels: Integers) -> "ImageSet":
        """The same images with other labels, without a copy of their pixels."""
        other = copy.copy(self)
        other.labels = labels
        return other.to(self.device)

    def to(self, device: torch.device | str) -> "ImageSet":
        """This set with its pixels on `device`, or on the CPU if they would crowd it.

        The pixels are moved once for all the subsets that share them.
        """
        pixels = self._pixels.on(torch.device(device))
        if pixels is self._placed[0]:
            return self
        moved = copy.copy(self)
        rows, labels = (
            values.to(pixels.device, non_blocking=pixels.is_cuda) for values in (self._rows, self.labels)
        )
        moved._placed = (pixels, rows, labels)
        return moved

    def fingerprint(self) -> str:
        """A hash of the shared pixels, of which images this set holds, and of their labels."""
        digest = hashlib.sha256(f"{self._pixels.digest()}{self.shape}".encode())
        digest.update(self._rows.numpy().tobytes() + self.labels.numpy().tobytes())
        return digest.hexdigest()

    def statistics(self) -> tuple[list[float], list[float]]:
        """Mean and standard deviation of each channel, on the scale of `get_batch`.

        Sums are whole numbers, so neither order nor threads change them. A constant channel has
        deviation 0.
        """
        channels, height, width = self.shape
        if not len(self):
            raise SetupError("An empty set of images has no statistics.")
        counts = torch.zeros(channels, 256, dtype=torch.int64)
        for rows in self._rows.sort().values.split(max(1, BLOCK_BYTES // math.prod(self.shape))):
            block = self._pixels.tensor.index_select(0, rows)
            for channel in range(channels):
                counts[channel] += torch.bincount(block[:, channel].flatten(), minlength=256)
        total = len(self) * height * width
        sums, squares = ((counts * torch.arange(256) ** power).sum(dim=1).tolist() for power in (1, 2))
        spreads = [math.sqrt(total * square - one**2) for one, square in zip(sums, squares, strict=True)]
        return [one / total / 255 for one in sums], [spread / total / 255 for spread in spreads]


class _Part(ImageSet):
    """Some images of a subclass, which is asked by its own indices, as it may hold more for each image."""

    def __init__(self, whole: ImageSet, chosen: Tensor) -> None:
        super().__init__(whole._pixels, whole.labels[chosen], whole.rows[chosen])
        self._whole, self._chosen = whole, chosen % max(len(whole), 1)

    def __getitem__(self, index: int) -> Any:
        if speaks_for(self._whole, "__getitem__"):
            return self._whole[int(self._chosen[index])]
        return apply_to_collection(self.get_batch(torch.tensor([index])), Tensor, lambda batch: batch[0])

    def get_batch(self, indices: Tensor) -> Any:
        return fetcher(self._whole)(self._chosen[indices.cpu()])

    def relabelled(self, labels: Integers) -> ImageSet:
        given, every = super().relabelled(labels).labels, self._whole.labels.clone()
        every[self._chosen] = given
        if not torch.equal(every[self._chosen], given):
            raise SetupError("An image that is in this subset twice is given two labels. Give it one.")
        return _Part(self._whole.relabelled(every), self._chosen)


@dataclass(frozen=True)
class ImageData:
    """What `load_images` found.

    `knn_bank` and `knn_queries` hold labelled images only, and are None together. `sites` names the
    site of each training image, and `groups` its group, such as a patient. `test_sites` and `test_groups`
    do the same for the test images. None marks an image that is in no group, or a test image of no site.
    `fingerprint` covers the whole source as decoded, whatever the seed and the limits. `report` is for
    people; `record` holds the same facts in full, for JSON. `labelled_set` is what `labelled_root` names.
    """

    train: ImageSet
    test: ImageSet | None = None
    knn_bank: ImageSet | None = None
    knn_queries: ImageSet | None = None
    classes: list[Any] = field(default_factory=list)
    sites: list[Any] | None = field(default=None, repr=False)
    fingerprint: str = ""
    report: list[str] = field(default_factory=list, repr=False)
    record: dict[str, Any] = field(default_factory=dict, repr=False)
    test_sites: list[Any] | None = field(default=None, repr=False)
    groups: list[Any] | None = field(default=None, repr=False)
    test_groups: list[Any] | None = field(default=None, repr=False)
    labelled_set: "ImageData | None" = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in ("sites", "groups", "test_sites", "test_groups"):
            values, images = getattr(self, name), self.test if name.startswith("test") else self.train
            if values is not None and len(values) != len(images or ()):
                raise SetupError(f"{len(values)} {name} for {len(images or ())} images: give one for each.")


def refuse_doubtful_layout(data: ImageData) -> None:
    """Folders that may be sites or classes count as sites only for a caller that asks for sites."""
    if doubt := data.record.get(LAYOUT_DOUBT):
        raise SetupError(doubt)


def _integers(values: Integers, what: str) -> Tensor:
    tensor = torch.as_tensor(np.ascontiguousarray(values) if not isinstance(values, Tensor) else values)
    if tensor.ndim != 1 or (len(tensor) and (tensor.is_floating_point() or tensor.dtype == torch.bool)):
        raise SetupError(f"{what} are {tensor.dtype} of shape {tuple(tensor.shape)}: give a row of integers.")
    return tensor.to("cpu", torch.int64)
