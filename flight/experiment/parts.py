"""Single objects from their section of the settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn

from flight.config import recipes, targets
from flight.config.catalogue import GROUPS, LISTS
from flight.config.lists import parts_of
from flight.core import LocalTraining
from flight.core.contracts import traits
from flight.data import Augment, ImageData, ImageSet, load_images
from flight.errors import SetupError
from flight.errors.limits import within_memory
from flight.errors.types import check_settings, check_type
from flight.models import Backbone, Optimizer
from flight.models.pretrained import frozen, load_whole, read_weights, state_hash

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
    return _call(settings[group], group, _label(settings, group), offered)


def instantiate_all(settings: Settings, group: str) -> list[Any]:
    """The parts listed as `rules` or as `callbacks`."""
    listed = parts_of(settings, group).items()
    return [_call(part, f"{group}.{name}", f"{group}=[{name}]", {}) for name, part in listed]


def check_own(settings: Settings) -> None:
    """Check the settings of a user's own classes by their annotations, without building anything."""
    sections = {group: settings[group] for group in GROUPS}
    sections |= {
        f"{group}.{name}": part for group in LISTS for name, part in parts_of(settings, group).items()
    }
    for path, section in sections.items():
        if targets.is_own(section):
            check_settings(path, targets.target(section, path), _checkable(section))


def _checkable(section: Settings) -> dict[str, Any]:
    """ATC's `top_k` may be given by task, and is spelt out for each client before the class sees it.

    A backbone's file may hold null for `weights` and `freeze`, which its class need not take.
    """
    return {
        key: value
        for key, value in arguments(section).items()
        if key != "top_k" or not isinstance(value, dict)
        if key not in ("weights", "freeze") or value is not None
    }


def recipe_notes(settings: Settings, model: object) -> list[str]:
    return [] if traits(model).uses_labels else recipes.notes(settings)


def _label(settings: Settings, group: str) -> str:
    return f"{group}={settings[group]['name']}"


def _call(section: Settings, path: str, label: str, offered: Mapping[str, Any]) -> Any:
    kind = targets.target(section, label)
    signature = targets.signature_of(kind)
    check_settings(path, kind, arguments(section))
    given = {name: make() for name, make in offered.items() if name in signature.parameters}
    given.update(arguments(section))
    try:
        signature.bind(**given)
    except TypeError as error:
        raise SetupError(f"{label} does not fit {kind.__name__}: {error}.") from error
    with within_memory(label):
        return kind(**given)


def build_data(settings: Settings) -> ImageData:
    return load_images(settings["data"]["name"], seed=settings["seed"], **arguments(settings["data"]))


def build_backbone(settings: Settings, images: ImageSet) -> Any:
    """A backbone for such images. Unless it is given weights, they come from torch's global generator."""
    channels, size, _ = images.shape
    if settings.get("init") is not None:
        from flight.experiment.init import initial_backbone  # which may have to build that run's data

        return initial_backbone(settings)
    if "_target_" in settings["backbone"]:
        return _own_backbone(settings, channels, size)
    options = arguments(settings["backbone"])
    # Exported weights bring their own normalisation.
    if options.pop("standardize", False) and not (
        options.get("weights") and read_weights(options["weights"])[1]
    ):
        mean, deviations = images.statistics()
        options.update(mean=mean, std=[deviation or 1.0 for deviation in deviations])
    return Backbone(settings["backbone"]["name"], channels=channels, size=size, **options)


def own_architecture(section: Settings, channels: int, size: int) -> dict[str, Any]:
    """What rebuilds a backbone of the user's. `weights` and `freeze` are flight's, unless its class takes them."""
    named = targets.signature_of(targets.target(section, f"backbone={section['name']}")).parameters
    given = {key: value for key, value in {"channels": channels, "size": size}.items() if key in named}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in named.values())
    for key, value in arguments(section).items():
        if key == "norm" and value is None and key not in named:  # inherited from one of flight's files
            continue
        if key != "weights_hash" and (key not in ("weights", "freeze") or key in named or takes_any):
            given[key] = value
    form = {"channels": channels, "size": size}
    return {"name": section["name"], **form, "_target_": section["_target_"], "arguments": given}


def _own_backbone(settings: Settings, channels: int, size: int) -> Any:
    section, label = settings["backbone"], _label(settings, "backbone")
    architecture = own_architecture(section, channels, size)
    given = architecture["arguments"]
    backbone = _call({"_target_": section["_target_"], **given}, "backbone", label, {})
    if not isinstance(backbone, nn.Module):
        raise SetupError(f"{label} builds a {type(backbone).__name__}. Let it build a torch.nn.Module.")
    vars(backbone)["architecture"] = architecture
    left = {key: section.get(key) for key in ("weights", "freeze") if key not in given}
    check_type("backbone.weights", left.get("weights"), str | None)
    check_type("backbone.freeze", left.get("freeze"), bool | None)
    if (path := left.get("weights")) is not None:
        load_whole(backbone, state := read_weights(path)[0], f"backbone.weights={path}")
        vars(backbone)["weights_hash"] = state_hash(state)
    return frozen(backbone) if left.get("freeze") else backbone


def build_augment(settings: Settings) -> Any:
    if "_target_" in settings["augment"]:
        return instantiate(settings, "augment")
    return Augment(**arguments(settings["augment"]))


def build_optimizer(settings: Settings) -> Optimizer:
    local = settings["local"]
    return Optimizer(local["optimizer"], local["lr"], local["momentum"], local["weight_decay"])


def build_local(settings: Settings) -> LocalTraining:
    names = {field.name for field in dataclasses.fields(LocalTraining)}
    return LocalTraining(**{key: value for key, value in settings["local"].items() if key in names})
