"""Images, their partition among clients, and batched augmentation."""

from flight.data.augment.views import Augment
from flight.data.images import ImageData, ImageSet
from flight.data.partitions.dealing import Partition, partition
from flight.data.partitions.subsets import labelled_subset
from flight.data.sources.loading import load_images
from flight.errors.types import type_exports

__all__ = ["Augment", "ImageData", "ImageSet", "Partition", "labelled_subset", "load_images", "partition"]
type_exports(globals(), methods_of=(Partition,))
