"""Which of a module's tensors an update rule takes for the encoder, the predictor and the target."""

from dataclasses import dataclass

from torch import Tensor, nn

from flight.core import Plan
from flight.core.features import HEAD, feature_paths
from flight.core.finite import is_finite
from flight.core.rule import ADDED
from flight.core.sharing import auxiliary_names, tensors_under
from flight.core.weights import named_tensors
from flight.models import BYOL, MoCo
from flight.models.backbones import main_path_convolutions


@dataclass(frozen=True)
class Roles:
    """The defaults are BYOL's.

    Attributes:
        encoder: The names of its tensors: all that is sent but the predictor. None is the layer called `encoder`.
        predictor: Its module path, if there is one.
        target: Whether the layer `encoder` has a copy called `target`, which each client keeps between visits.
    """

    encoder: tuple[str, ...] | None = None
    predictor: str | None = "predictor"
    target: bool = True

    @classmethod
    def of(cls, plan: Plan, needs_predictor: bool) -> "Roles":
        """Outside BYOL, the projector or else the head stands in for a predictor that is needed and missing."""
        model, layers = plan.model, dict(plan.model.named_modules(remove_duplicate=False))
        if isinstance(model, BYOL):
            return cls(predictor=None if model.predictor is None else "predictor")
        stand_ins = (feature_paths(model)[1], HEAD) if needs_predictor else ()
        predictor = next((path for path in ("predictor", *stand_ins) if path in layers), None)
        others = tensors_under(model, [path for path in (predictor, ADDED) if path and path in layers])
        finite = (
            name for name, value in plan.initial.items() if is_finite(value)
        )  # a mask cannot be blended
        return cls(
            tuple(name for name in finite if name not in others), predictor, _has_target(model, layers)
        )

    @property
    def prefix(self) -> str:
        """What the module's own names have before those that `tensors` gives for the encoder."""
        return "encoder." if self.encoder is None else ""

    def tensors(self, model: nn.Module, role: str) -> dict[str, Tensor]:
        """Those of the "encoder", the "predictor" or the "target" in a client's module."""
        if role == "encoder" and self.encoder is not None:
            every = named_tensors(model)
            return {name: every[name] for name in self.encoder}
        return named_tensors(model.get_submodule(str(self.predictor) if role == "predictor" else role))

    def compared(self, model: nn.Module, norm: str) -> list[str]:
        """The encoder's parameters, or under "conv_mean" the kernels on its backbone's main path."""
        encoder = self.tensors(model, "encoder")
        if norm == "l2":
            return [name for name, value in encoder.items() if isinstance(value, nn.Parameter)]
        path = feature_paths(model)[0] or ""
        kernels = (f"{path}.{name}".lstrip(".") for name in main_path_convolutions(model.get_submodule(path)))
        return [name for kernel in kernels if (name := kernel.removeprefix(self.prefix)) in encoder]


def _has_target(model: nn.Module, layers: dict[str, nn.Module]) -> bool:
    if isinstance(model, MoCo) or not {"encoder", "target"} <= layers.keys():  # MoCo's restarts in each visit
        return False
    online, target = (
        {n: t.shape for n, t in named_tensors(layers[path]).items()} for path in ("encoder", "target")
    )
    return online == target and tensors_under(model, ["target"]) <= auxiliary_names(model)
