"""Images, their partition among clients, and batched augmentation."""

from flight.data.augment import Augment
from flight.data.images import ImageData, ImageSet
from flight.data.loading import load_images
from flight.data.partitions import Partition, partition
from flight.data.subsets import labelled_subset

__all__ = ["Augment", "ImageData", "ImageSet", "Partition", "labelled_subset", "load_images", "partition"]
