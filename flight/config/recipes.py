"""Whether a user's own model file trains as the built-in self-supervised ones do."""

from collections.abc import Mapping
from typing import Any

from flight.config.catalogue import BUILT_IN, Catalogue

LINE = "defaults: [/recipe/self_supervised@_global_, _self_]"


class Loaded(dict[str, Any]):
    """Settings, with one fact about the files that they came from."""

    unlike_byol: Mapping[str, tuple[Any, Any]] = {}


def unlike_byol(
    catalogue: Catalogue,
    asked: Mapping[str, Any],
    choices: Mapping[str, Any],
    local: Mapping[str, Any],
    overrides: Mapping[str, Any],
) -> dict[str, tuple[Any, Any]]:
    """For a user's model file without any recipe: (its value, BYOL's) of each `local` setting that differs.

    `local` is that section as the groups' files alone give it.
    """
    if catalogue.files["model"][choices["model"]].is_relative_to(BUILT_IN):
        return {}
    if local != catalogue.compose({"model": "supervised"})[0]["local"]:
        return {}
    own, byol = (
        catalogue.compose({**asked, "model": name})[0]["local"] for name in (choices["model"], "byol")
    )
    settled = {key.removeprefix("local.") for key in overrides if key.startswith("local.")}
    if overrides.get("local.steps", own["steps"]) is not None:
        settled.add("epochs")
    return {key: (own[key], byol[key]) for key in own if own[key] != byol[key] and key not in settled}


def notes(settings: Mapping[str, Any]) -> list[str]:
    """What to tell the user if the model turns out to be self-supervised."""
    if not (isinstance(settings, Loaded) and settings.unlike_byol):
        return []
    name = settings["model"]["name"]
    listed = ", ".join(
        f"local.{key}={own} (BYOL: {byol})" for key, (own, byol) in settings.unlike_byol.items()
    )
    return [
        f"model={name} is self-supervised, but its file includes no recipe, so it trains with {listed}. "
        f"For BYOL's recipe, put this line in model/{name}.yaml:\n  {LINE}"
    ]
