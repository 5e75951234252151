"""What a run's settings mean for its backbone, and what is refused before it trains."""

from copy import copy
from pathlib import Path
from typing import Any

from torch import nn

from flight.config import targets
from flight.core import seeding
from flight.core.contracts import HasBackbone, offers, traits
from flight.core.copying import copy_module
from flight.core.lineage import lineages
from flight.data.checks import listed
from flight.data.overlap import content_keys, copied
from flight.errors import SetupError
from flight.evaluation.encoders import is_own, stored_target
from flight.evaluation.export import traced
from flight.experiment.clients import Clients
from flight.experiment.init import inherited
from flight.experiment.parts import Settings
from flight.models.backbones import measured_width


def completed(settings: Settings, folder: Path) -> Settings:
    """The settings with what `init` adds to them."""
    given = {"init": settings.get("init")}
    given |= {f"backbone.{key}": settings["backbone"].get(key) for key in ("weights", "pretrained", "freeze")}
    if targets.is_text_model(settings["model"]) and (key := next(filter(given.get, given), None)):
        raise SetupError(
            f"{key} is for image backbones, and model={settings['model']['name']} has none. Leave it out."
        )
    return inherited(settings, folder) if given["init"] else settings


def with_weights_hash(settings: Settings, clients: Clients) -> Settings:
    """The settings with a hash of the weights that the backbone was given, so that no run continues with others."""
    given = settings.get("init") or any(settings["backbone"].get(key) for key in ("weights", "pretrained"))
    found = (vars(part).get("weights_hash") for part in (_model(clients).modules() if given else ()))
    if (weights_hash := next(filter(None, found), None)) is None:
        return settings
    hashed: Any = copy(settings)
    hashed["backbone"] = {**settings["backbone"], "weights_hash": weights_hash}
    return hashed


def check_start(settings: Settings, clients: Clients) -> None:
    section, name = settings["backbone"], settings["model"]["name"]
    if settings["evaluate"] and settings["data"]["name"] in ("mixed", "text"):
        raise SetupError(
            f"evaluate needs one labelled set of images, and data={settings['data']['name']} is none. Leave it out."
        )
    if not (settings["evaluate"] or section.get("freeze") or settings.get("init") or "_target_" in section):
        return
    model = _model(clients)
    backbone: Any = model.backbone if offers(model, HasBackbone) else None
    if getattr(backbone, "_frozen", False) and not traits(model).uses_labels:
        raise SetupError(
            f"backbone.freeze=true leaves model={name} no encoder to train. For a linear probe, use model=supervised."
        )
    if settings["evaluate"]:
        _check_evaluation(settings, clients, backbone)
    if hasattr(backbone, "architecture") and is_own(backbone):
        _check_own(settings, clients, backbone)
    unseen = (clients.partition and clients.partition.unseen) or {}
    for lineage in set(lineages(model).values()):
        theirs = {name: content_keys([own if len(own) else scored]) for name, (own, scored) in unseen.items()}
        if sites := [name for name, keys in theirs.items() if copied(keys, lineage.keys).any()]:
            clients.report.append(
                f"Warning: {listed(sites)} took part in {lineage.run}, from which this run starts, so unseen/... "
                "flatters the model. Give both runs the same partition.unseen."
            )


def _check_evaluation(settings: Settings, clients: Clients, backbone: Any) -> None:
    refusal = f"evaluate=[{','.join(settings['evaluate'])}] could not follow the training"
    if not hasattr(backbone, "architecture"):
        raise SetupError(
            f"{refusal}: model={settings['model']['name']} does not keep the backbone that it is given as `backbone`. "
            "Let it do so, or leave evaluate out."
        )
    data = clients.record["data"]
    if not (data.get("labelled", data)["test"] and data.get("labelled", data)["classes"]):
        raise SetupError(
            f"{refusal}: it needs labelled training and test images. data.labelled_root can name some."
        )


def _check_own(settings: Settings, clients: Clients, backbone: Any) -> None:
    label, form = f"backbone={settings['backbone']['name']}", backbone.architecture
    if not targets.is_own(settings["model"]):  # a user's model may use its backbone in any way
        width = measured_width(backbone, form["channels"], form["size"], label)
        if width != backbone.width:
            raise SetupError(
                f"{label} gives {width} features, but its `width` is {backbone.width}. Correct that."
            )
    try:
        stored_target(form["_target_"])
    except SetupError as error:
        if settings["evaluate"]:
            raise SetupError(f"evaluate could not follow the training: {error}") from error
        clients.report.append(f"Warning: this run cannot be evaluated, exported or predicted with. {error}")
        return
    try:
        with seeding.seeded(0):
            traced(copy_module(backbone).eval(), form)
    except SetupError as error:
        clients.report.append(f"Warning: `flight export` will refuse this run. {error}")


def _model(clients: Clients) -> nn.Module:
    """Client 0's."""
    if isinstance(clients.model, nn.Module):
        return clients.model
    with seeding.seeded(0):
        return clients.model(0)
