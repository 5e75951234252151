"""Config files and overrides, merged into one checked, plain dict."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from flight.config import lists, recipes
from flight.config.catalogue import GROUPS, LISTS, OPTIONAL, PRESETS, Catalogue
from flight.config.overrides import LITERAL
from flight.config.schema import checked, typed_section
from flight.config.targets import builds, is_text_model
from flight.errors import SetupError, nearest
from flight.runfolder.settings import flatten

DEFAULT_CLIENTS = 5
_PRECISIONS = {32: "32-true", 16: "16-mixed", "bf16": "bf16-mixed"}
_PUBLISHED_VIEWS = {"FedSC": "fedsc", "Orchestra": "orchestra", "SimCLRRotation": "fedu2"}


def load_settings(overrides: Mapping[str, Any], catalogue: Catalogue | None = None) -> dict[str, Any]:
    _refuse_hydras_own(overrides)
    catalogue = catalogue or Catalogue()
    catalogue.make_importable()
    asked = {key: value for key, value in overrides.items() if key in GROUPS + PRESETS}
    settings, choices = catalogue.compose(asked)
    if choices["privacy"] != "none" and choices["sampler"] == "uniform":
        asked.setdefault("sampler", "poisson")
        settings, choices = catalogue.compose(asked)
    # Without the presets, the files show which keys there are, and their types.
    known, _ = catalogue.compose({group: choices[group] for group in GROUPS})
    if choices["augment"] == "auto":
        settings, choices = catalogue.compose({**asked, "augment": _augmentation(known, choices)})
        known, _ = catalogue.compose({group: choices[group] for group in GROUPS})
    presets_lists = {group: settings.pop(group, None) for group in LISTS}
    _drop_inapplicable(settings, known, catalogue, choices)
    _choose_one(settings, overrides, "local", "epochs", "steps")
    _choose_one(settings, overrides, "privacy", "epsilon", "noise_multiplier")
    if choices["privacy"] != "none" and standardizes(settings["backbone"]):
        settings["backbone"]["standardize"] = False  # by statistics of the clients' images, which are private
    values: dict[str, Any] = {}
    for group, preset in presets_lists.items():
        if names := lists.chosen(group, overrides.get(group, preset)):
            settings[group], known[group] = (lists.section(group, names, catalogue) for _ in range(2))
            values |= lists.options(group, preset, names) | lists.options(group, overrides.get(group), names)
    for key, value in {**values, **overrides}.items():
        if key not in (*asked, *LISTS):
            _assign(settings, known, key, value)
    try:
        settings = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(settings), resolve=True))
    except OmegaConfBaseException as error:
        raise SetupError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    for group in GROUPS:
        settings[group] = {"name": choices[group], **typed_section(group, settings[group], known[group])}
    if settings.get("init") is not None:  # the backbone is that run's, with which the command must agree
        said = {
            "freeze",
            *(key.removeprefix("backbone.") for key in overrides if key.startswith("backbone.")),
        }
        said |= {"name"} if "backbone" in overrides else set()
        settings["backbone"] = {key: value for key, value in settings["backbone"].items() if key in said}
    elif "_target_" in (backbone := settings["backbone"]):  # whose class gets a null only if one was written
        written = catalogue.part("backbone", choices["backbone"])
        for key in ("weights", "freeze"):
            if backbone[key] is None and key not in written and f"backbone.{key}" not in overrides:
                del backbone[key]
    for group in LISTS:
        for name, defaults in lists.parts_of(known, group).items():
            settings[group][name] = typed_section(f"{group}.{name}", settings[group][name], defaults)
    if choices["method"] is not None:
        _keep_method(choices, overrides, catalogue)
        for name, part in lists.parts_of(settings, "rules").items():
            if "_target_" in part and part["_target_"] == settings["update"].get("_target_"):
                raise SetupError(
                    f"method={choices['method']} has an update of its own, which rules=[{name}] would replace. "
                    "Leave one of them out."
                )
    loaded = recipes.Loaded(_completed({**{preset: choices[preset] for preset in PRESETS}, **settings}))
    loaded.unlike_byol = recipes.unlike_byol(catalogue, asked, choices, known["local"], overrides)
    return loaded


def standardizes(backbone: Mapping[str, Any]) -> bool:
    return "_target_" not in backbone and bool(backbone.get("standardize"))


def _refuse_hydras_own(overrides: Mapping[str, Any]) -> None:
    for key in overrides:
        if re.match(r"hydra([./]|$)", key):
            raise SetupError(
                f"{key} does not apply: Hydra only merges flight's config files, so its launchers, sweepers and "
                "folders are not used. To spread a sweep over Slurm jobs, give each task of a job array one cell: "
                "flight train -m --cell $SLURM_ARRAY_TASK_ID ... To place the results, set output."
            )


def _keep_method(choices: Mapping[str, Any], overrides: Mapping[str, Any], catalogue: Catalogue) -> None:
    """A method's name labels its row in a table, so the command line may not undo what defines it."""
    for key, value in catalogue.fixed_by("method", choices["method"]).items():
        if overrides.get(key, value) != value:
            raise SetupError(
                f"method={choices['method']} means {key}={value}, which {key}={overrides[key]} contradicts. "
                "Leave one of them out."
            )


def _augmentation(files: Mapping[str, Any], choices: Mapping[str, Any]) -> str:
    """From what the chosen files build, whatever they are called."""
    model, label = files["model"], f"model={choices['model']}"
    if is_text_model(model) or builds(model, label, "flight.models.Supervised"):
        return "none"
    if files["data"].get("name", choices["data"]) in ("digits", "mnist"):
        return "gentle"
    for kind, views in _PUBLISHED_VIEWS.items():
        if builds(model, label, f"flight.models.{kind}"):
            return views
    first_version = model.get("projector", "linear") == "linear"
    return "moco" if first_version and builds(model, label, "flight.models.MoCo") else "standard"


def _drop_inapplicable(
    settings: dict[str, Any], known: Mapping[str, Any], catalogue: Catalogue, choices: Mapping[str, Any]
) -> None:
    """A preset's key may belong to another choice of its group. If it belongs to none, it is misspelt."""
    presets = " ".join(f"{preset}={choices[preset]}" for preset in PRESETS if choices[preset])
    for section, values in settings.items():
        if section not in known:
            raise SetupError(f"{presets} sets {section}, which is unknown.{nearest(section, known)}")
        if not isinstance(known[section], dict):
            continue
        if not isinstance(values, dict):
            choose = (
                f"put `- override /{section}: {values}` in `defaults`" if section in GROUPS else "remove it"
            )
            raise SetupError(f"{presets} sets {section}: {values}. Give it keys, or {choose}.")
        for key in [key for key in values if key not in known[section]]:
            if section not in GROUPS or key not in catalogue.keys_of(section):
                raise SetupError(
                    f"{presets} sets {section}.{key}, which is unknown.{nearest(key, known[section])}"
                )
            del values[key]


def _choose_one(
    settings: dict[str, Any], overrides: Mapping[str, Any], group: str, usual: str, other: str
) -> None:
    """Two keys exclude each other, so the one that was set later stands."""
    section = settings[group]
    if not {usual, other} <= section.keys():
        return
    if overrides.get(f"{group}.{usual}") is not None:
        section[other] = None
    elif overrides.get(f"{group}.{other}", section[other]) is not None:
        section[usual] = None


def _assign(settings: dict[str, Any], known: Mapping[str, Any], key: str, value: Any) -> None:
    keys = [
        name for name in flatten(known) if not name.endswith((".name", "._target_")) or name == "wandb.name"
    ]
    *sections, last = key.split(".")
    place: Any = settings
    for section in sections:
        place = place.get(section) if isinstance(place, dict) else None
    # A group's setting may itself be a mapping, such as one entry for each task, which a preset has filled.
    nested = isinstance(place, dict) and last in place and len(sections) + isinstance(place[last], dict) > 1
    is_part = len(sections) == 1 and sections[0] in LISTS
    if key not in keys and (is_part or not nested):
        raise SetupError(_unknown(key, keys, settings))
    if isinstance(value, str) and LITERAL.fullmatch(key):
        value = re.sub(r"(\\*)\$\{", lambda found: found[1] * 2 + r"\${", value)
    place[last] = value


def _unknown(key: str, keys: list[str], settings: Mapping[str, Any]) -> str:
    section = key.partition(".")[0]
    own = [name.removeprefix(f"{section}.") for name in keys if name.startswith(f"{section}.")]
    if section in LISTS and key.split(".")[1] not in lists.parts_of(settings, section):
        part = key.split(".")[1]
        return f"{key} is unknown, since {part} is not among the {section}. Add it, as in {section}=[{part}]."
    if section in OPTIONAL and settings[section].get("name") is None:
        return f"{key} needs a choice for {section}, which is off. `flight train --show` lists the choices."
    if section in GROUPS + LISTS:
        owner = f"{section}={settings[section].get('name')}"
        listed = f"{owner} takes: {', '.join(own)}." if own else f"{owner} takes no settings."
        close = nearest(key.partition(".")[2], own).replace("mean ", f"mean {section}.")
        return f"{key} is unknown.{close} {listed}"
    elsewhere = [name for name in keys if name.endswith(f".{key}")]
    hint = (
        f" Did you mean {' or '.join(elsewhere)}?"
        if elsewhere
        else nearest(key, [*keys, *GROUPS, *LISTS, *PRESETS])
    )
    return f"{key} is unknown.{hint or ' `flight train --show` lists the settings.'}"


def _completed(settings: dict[str, Any]) -> dict[str, Any]:
    """Fill in what follows from other settings, so that equal experiments have equal settings."""
    if isinstance(settings["precision"], int | str):
        settings["precision"] = _PRECISIONS.get(settings["precision"], settings["precision"])
    if isinstance(settings["evaluate"], str):
        settings["evaluate"] = [settings["evaluate"]]
    settings = checked(settings)
    if settings["clients"] is None and settings["partition"]["name"] != "natural":
        settings["clients"] = DEFAULT_CLIENTS
    if settings["early_stopping"]["patience"] is not None:  # then the evaluations' spacing decides the result
        settings["early_stopping"]["every"] = settings["evaluate_every"]
    if "unseen" in settings["partition"]:
        settings["partition"]["unseen"] = _unseen(settings["partition"]["unseen"])
    for key, value in settings["data"].items():
        if key.endswith("root") and isinstance(value, str) and value:
            settings["data"][key] = os.path.abspath(Path(value).expanduser())
    images, table = (settings["data"].get(key) for key in ("images", "root"))
    if (
        images and table and not os.path.isdir(Path(table).parent / images)
    ):  # beside the table, else from here
        settings["data"]["images"] = os.path.abspath(Path(images).expanduser())
    return settings


def _unseen(value: Any) -> Any:
    """A count, or names in one order and one form."""
    if isinstance(value, str | list):
        value = sorted(set(map(str, [value] if isinstance(value, str) else value)))
    return value or None
