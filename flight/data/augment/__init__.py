"""Random views of whole batches. Users' pickles name `Augment` by this path."""

from flight.data.augment.views import Augment

__all__ = ["Augment"]
