"""Single objects from their section of the settings."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from flight.config import targets
from flight.config.lists import parts_of
from flight.core import LocalTraining
from flight.data import Augment, ImageData, ImageSet, Partition, load_images, partition
from flight.errors import SetupError
from flight.models import Backbone, Optimizer

Settings = Mapping[str, Any]


def arguments(section: Settings) -> dict[str, Any]:
    return {key: value for key, value in section.items() if key not in ("name", "_target_")}


def target(settings: Settings, group: str) -> Any:
    return targets.target(settings[group], _label(settings, group))


def builds(settings: Settings, group: str, base: str) -> bool:
    """Whether a group's `_target_` is the class at the path `base`, or one derived from it."""
    return targets.builds(settings[group], _label(settings, group), base)


def instantiate(settings: Settings, group: str, **offered: Any) -> Any:
    """Call a group's `_target_` with its settings, and with those `offered` values that it names."""
    return _call(settings[group], _label(settings, group), offered)


def instantiate_all(settings: Settings, group: str) -> list[Any]:
    """The parts listed as `rules` or as `callbacks`."""
    return [_call(part, f"{group}=[{name}]", {}) for name, part in parts_of(settings, group).items()]


def _label(settings: Settings, group: str) -> str:
    return f"{group}={settings[group]['name']}"


def _call(section: Settings, label: str, offered: Mapping[str, Any]) -> Any:
    kind = targets.target(section, label)
    signature = inspect.signature(kind)
    given = {name: make() for name, make in offered.items() if name in signature.parameters}
    given.update(arguments(section))
    try:
        signature.bind(**given)
    except TypeError as error:
        raise SetupError(f"{label} does not fit {kind.__name__}: {error}.") from error
    return kind(**given)


def build_data(settings: Settings) -> ImageData:
    return load_images(settings["data"]["name"], seed=settings["seed"], **arguments(settings["data"]))


def build_partition(settings: Settings, data: ImageData) -> Partition:
    section = settings["partition"]
    return partition(
        data, section["name"], clients=settings["clients"], seed=settings["seed"], **arguments(section)
    )


def build_backbone(settings: Settings, images: ImageSet) -> Any:
    """A backbone for such images. Its weights come from torch's global generator."""
    channels, size, _ = images.shape
    if "_target_" in settings["backbone"]:
        return instantiate(settings, "backbone", channels=lambda: channels, size=lambda: size)
    options = arguments(settings["backbone"])
    if options.pop("standardize", False):
        mean, deviations = images.statistics()
        options.update(mean=mean, std=[deviation or 1.0 for deviation in deviations])
    return Backbone(settings["backbone"]["name"], channels=channels, size=size, **options)


def build_augment(settings: Settings) -> Any:
    if "_target_" in settings["augment"]:
        return instantiate(settings, "augment")
    return Augment(**arguments(settings["augment"]))


def build_optimizer(settings: Settings) -> Optimizer:
    local = settings["local"]
    return Optimizer(local["optimizer"], local["lr"], local["momentum"], local["weight_decay"])


def build_local(settings: Settings) -> LocalTraining:
    return LocalTraining(
        **{field.name: settings["local"][field.name] for field in dataclasses.fields(LocalTraining)}
    )
