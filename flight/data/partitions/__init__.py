"""Which client gets which images. Users' pickles name `Partition` by this path."""

from flight.data.partitions.dealing import Partition, partition

__all__ = ["Partition", "partition"]
