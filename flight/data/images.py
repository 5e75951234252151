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
    """A torch data set of images of one size, with their labels, which can also serve whole batches quickly.

    An item is a pair of a float image with values from 0 to 1 and its label. Subsets share their pixels, and a set
    that is memory-mapped from the cache is pickled by its path.

    A subclass may override `__getitem__`, `get_batch` or both, and its subsets then read through it. `labels`,
    `statistics` and `fingerprint` go on describing what is stored.

    Args:
        pixels: The images, as uint8 of shape (images, channels, height, width).
        labels: A whole number for each image of the set, where -1 means unlabelled. By default all are unlabelled.
        rows: The indices into `pixels` of the images that belong to the set. By default all do.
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
        """The channels, height and width of one image."""
        _, channels, height, width = self._pixels.tensor.shape
        return channels, height, width

    @property
    def labels(self) -> Tensor:
        """Each image's label, as an int64 tensor on the CPU, where -1 means unlabelled."""
        return self._stored_labels

    @labels.setter
    def labels(self, labels: Integers) -> None:
        self._hold(self._rows, labels)

    @property
    def rows(self) -> Tensor:
        """Each image's index among the pixels that the set shares with others."""
        return self._rows

    @property
    def labelled(self) -> bool:
        """Whether every image has a label."""
        return bool((self.labels >= 0).all())

    @property
    def device(self) -> torch.device:
        """The device on which `get_batch` puts its result. `labels` and single items are always on the CPU."""
        return self._placed[0].device

    def get_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return several images and their labels at once. flight calls it for each batch, instead of reading items.

        Args:
            indices: A tensor with the images' places in this set.

        Returns:
            New float32 images of shape (batch, channels, height, width) with values from 0 to 1, and their int64
            labels.
        """
        pixels, rows, labels = self._placed
        if not (indices.is_cpu and rows.is_cpu):
            indices = indices.to(rows.device, non_blocking=rows.is_cuda)
        images = pixels.index_select(0, rows.index_select(0, indices)).float()
        return images.div_(_WHITE), labels.index_select(0, indices)

    def subset(self, indices: Integers) -> "ImageSet":
        """Return some of the images as a new set, without copying their pixels.

        Args:
            indices: The images' places in this set, in the order that they are to have.
        """
        chosen = _integers(indices, "Indices")
        if not reads_as(self, ImageSet):
            return _Part(self, chosen)
        part = copy.copy(self)
        part._hold(self._rows[chosen], self.labels[chosen])
        return part.to(self.device)

    def shares_pixels(self, other: "ImageSet") -> bool:
        """Return whether two sets draw on the same stored pixels, as the subsets of one set do.

        Args:
            other: The set to compare with.
        """
        return self._pixels is other._pixels

    @staticmethod
    def joined(sets: "Sequence[ImageSet]") -> "ImageSet":
        """Return one set that holds the images of several, one after another.

        Args:
            sets: The sets to join. They must all share their pixels, as the subsets of one set do.
        """
        labels, rows = torch.cat([part.labels for part in sets]), torch.cat([part.rows for part in sets])
        return ImageSet(sets[0]._pixels, labels, rows)

    def relabelled(self, labels: Integers) -> "ImageSet":
        """Return the same images with other labels, without copying their pixels.

        Args:
            labels: A whole number for each image, where -1 means unlabelled.
        """
        other = copy.copy(self)
        other.labels = labels
        return other.to(self.device)

    def to(self, device: torch.device | str) -> "ImageSet":
        """Return this set with its pixels on a device, or on the CPU if they would crowd that device.

        The pixels are moved once for all the subsets that share them.

        Args:
            device: The device, such as "cuda".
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
        """Return a hash of the pixels, the choice of images and the labels, by which a run knows its data again."""
        digest = hashlib.sha256(f"{self._pixels.digest()}{self.shape}".encode())
        digest.update(self._rows.numpy().tobytes() + self.labels.numpy().tobytes())
        return digest.hexdigest()

    def statistics(self) -> tuple[list[float], list[float]]:
        """Return a list of each channel's mean and a list of its standard deviation, on the scale from 0 to 1.

        They come from sums of whole numbers, so neither order nor threads change them. A constant channel has the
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
    """A source of images with its splits, which `partition` deals to clients.

    `load_images` returns one. For arrays that you already have, write `ImageData(train=ImageSet(pixels, labels))`.

    Args:
        train: The training images.
        test: The test images, if there are any.
        knn_bank: The labelled images whose votes give the kNN score. It is None if and only if `knn_queries` is.
        knn_queries: The labelled images that the kNN score classifies.
        classes: The name of each class, from label 0.
        sites: The name of each training image's site, if the images come from several.
        fingerprint: A hash of the whole source as it was decoded, whatever the seed and the limits.
        report: Lines for the user that say what was found.
        record: The same facts in full, as data for JSON.
        test_sites: The name of each test image's site, with None for an image that belongs to no site.
        groups: Each training image's group, such as its patient, with None for an image that is in no group. The
            images of a group stay together when they are dealt.
        test_groups: Each test image's group, likewise.
        labelled_set: The labelled source that `labelled_root` names, which scores unlabelled training.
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
