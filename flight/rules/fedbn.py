"""FedBN (Li et al., 2021)."""

from lightning import LightningModule
from torch.nn.modules.batchnorm import _BatchNorm

from flight.core import Visit
from flight.core.sharing import tensors_under
from flight.errors import SetupError
from flight.rules.personal import Personal, make_private, train_private


class FedBN(Personal):
    """FedBN (Li et al., 2021), in which each client keeps its own BatchNorm layers.

    It keeps their statistics, scales and shifts. The layers are found by their type.
    """

    fastest_loop = "graph"

    def prepare(self, model: LightningModule) -> None:
        super().prepare(model)
        paths = [path for path, layer in model.named_modules() if isinstance(layer, _BatchNorm)]
        if not tensors_under(model, paths):
            raise SetupError(
                f"FedBN keeps BatchNorm's tensors with the clients, and {type(model).__name__} has none. "
                "Use a backbone with BatchNorm, such as backbone=cnn, or another `personal` rule."
            )
        make_private(model, paths)

    def adapt(self, model: LightningModule, visit: Visit) -> None:
        train_private(model, visit)
