"""The networks of timm and torchvision, without their classifiers."""

import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torchvision import models

from flight.errors import SetupError, nearest

State = dict[str, Tensor]
_AUXILIARY_HEADS = ("AuxLogits", "aux1", "aux2")  # of the Inception family


class Published(ABC):
    """One architecture of a library, built for images of three channels and one size, with random weights.

    Attributes:
        net: Maps normalised images to features.
        mean, std: The normalisation of the library's weights for it.
        heads: The top-level layers that a weights file may hold although `net` lacks them.
        source: Lines of code that build the same `model` without flight, the import first.
    """

    net: nn.Module
    mean: Sequence[float]
    std: Sequence[float]
    heads: Sequence[str]
    source: list[str]

    @abstractmethod
    def download(self) -> State:
        """The library's pretrained weights, from its cache if they are there."""

    @abstractmethod
    def converted(self, state: State) -> State:
        """Weights for another image size, or under older names, as `net` takes them."""


class Timm(Published):
    def __init__(self, arch: str, size: int) -> None:
        try:
            import timm
        except ImportError as error:
            raise SetupError(
                "backbone=timm needs the extra of that name. In flight's folder, run: pip install '.[timm]'."
            ) from error
        if not timm.is_model(arch):
            raise SetupError(
                f"backbone.arch={arch} is not among timm.list_models().{nearest(arch, timm.list_models())}"
            )
        self._arch, self._create = arch, timm.create_model
        fixed = getattr(timm.get_pretrained_cfg(arch), "fixed_input_size", False)
        options = {"num_classes": 0, **({"img_size": size} if fixed else {})}
        net = timm.create_model(arch, **options)
        net.fastest_loop = "lean"
        facts = net.pretrained_cfg
        classifiers = facts.get("classifier") or ()
        classifiers = [classifiers] if isinstance(classifiers, str) else classifiers
        self.net, self.mean, self.std = net, facts["mean"], facts["std"]
        self.heads = [*(name.partition(".")[0] for name in classifiers), *_AUXILIARY_HEADS]
        self.source = ["import timm", f"model = timm.create_model({_arguments(arch, options)})"]

    def download(self) -> State:
        return self._create(self._arch, pretrained=True).state_dict()

    def converted(self, state: State) -> State:
        convert = getattr(sys.modules[type(self.net).__module__], "checkpoint_filter_fn", None)
        return convert(state, self.net) if convert else state


class Torchvision(Published):
    def __init__(self, arch: str, size: int) -> None:
        name, _, tag = arch.partition(".")
        if name not in (known := models.list_models(models)):
            raise SetupError(
                f"backbone.arch={arch} is none of torchvision's classifiers.{nearest(name, known)}"
            )
        published = models.get_model_weights(name).__members__
        if (tag := tag or "DEFAULT") not in published:
            raise SetupError(
                f"backbone.arch={arch}: the weights of {name} are called {', '.join(published)}."
            )
        self._weights, inception = published[tag], name in ("googlenet", "inception_v3")
        options: dict[str, Any] = {"aux_logits": False, "init_weights": True} if inception else {}
        if name.startswith("vit_"):
            options["image_size"] = size
        if name.startswith("maxvit_"):
            options["input_size"] = (size, size)
        self.net = models.get_model(name, **options)
        *_, head = (
            path for path, layer in self.net.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)
        )
        self.net.set_submodule(head, nn.Identity())
        self.heads = [head.partition(".")[0], *_AUXILIARY_HEADS]
        # With their weights, torchvision has the two Inceptions turn ImageNet's normalisation into this one.
        preset = self._weights.transforms()
        self.mean, self.std = ([0.5] * 3, [0.5] * 3) if inception else (preset.mean, preset.std)
        self.source = [
            "from torchvision import models",
            f"model = models.get_model({_arguments(name, options)})",
            f"model.set_submodule({head!r}, nn.Identity())",
        ]

    def download(self) -> State:
        return self._weights.get_state_dict(check_hash=True, weights_only=True)

    def converted(self, state: State) -> State:
        if isinstance(self.net, models.VisionTransformer):
            resized = models.vision_transformer.interpolate_embeddings
            state = resized(self.net.image_size, self.net.patch_size, state)
            return {re.sub(r"mlp\.linear_([12])", _mlp_layer, name): value for name, value in state.items()}
        return {
            re.sub(r"(denselayer\d+\.\w+)\.([12])\.", r"\1\2.", name): value for name, value in state.items()
        }


LIBRARIES: dict[str, type[Timm | Torchvision]] = {"timm": Timm, "torchvision": Torchvision}


def _mlp_layer(old: re.Match[str]) -> str:
    return "mlp.0" if old[1] == "1" else "mlp.3"


def _arguments(name: str, options: dict[str, Any]) -> str:
    return ", ".join([repr(name), *(f"{key}={value!r}" for key, value in options.items())])
