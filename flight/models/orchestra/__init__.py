"""Orchestra: globally consistent clustering (Lubana et al., 2022)."""

from flight.models.orchestra.clustering import orchestra_centroids, sinkhorn
from flight.models.orchestra.model import Orchestra, orchestra_loss

__all__ = ["Orchestra", "orchestra_centroids", "orchestra_loss", "sinkhorn"]
