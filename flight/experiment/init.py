"""Starting a run from the backbone of another, with `init=RUN`."""

from copy import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any

from flight.config.naming import experiment_name
from flight.core.lineage import lineages, remember
from flight.data.decoding.forms import Form
from flight.errors import SetupError
from flight.experiment.evaluation.stored import StoredRun
from flight.experiment.parts import Settings
from flight.models.pretrained import frozen
from flight.runfolder.record import SOURCE, Record
from flight.runfolder.settings import INIT_RUN, digest


def inherited(settings: Settings, folder: Path) -> Settings:
    """The settings with the earlier run's backbone, and with the size and channels of its images."""
    earlier = _earlier(settings)
    if earlier.folder.resolve() == folder.resolve():
        raise SetupError(f"init and output both name {folder}. Give the new run another `output`.")
    architecture = earlier.encoder(next(iter(earlier.files))).backbone.architecture
    section = earlier.section("backbone") or {
        key: architecture[key] for key in ("name", "arch", "widths", "norm") if architecture.get(key)
    }
    section = {**section, "freeze": settings["backbone"].get("freeze") or None}
    for key, value in settings["backbone"].items():
        if key != "freeze" and value != (found := section.get(key, architecture.get(key))):
            name = "backbone" if key == "name" else f"backbone.{key}"
            raise SetupError(
                f"{name}={value}, but init takes the backbone of {earlier.folder}, which has {name}={found}. "
                "Leave it out."
            )
    data = dict(settings["data"])
    for key in ("size", "channels"):
        if data.get(key) not in (None, architecture[key]):
            raise SetupError(
                f"data.{key}={data[key]}, but the backbone of {earlier.folder} takes data.{key}={architecture[key]}. "
                "Set that, or leave it out."
            )
        data[key] = architecture[key]
    completed: Any = copy(settings)
    completed.update(backbone=section, data=data)
    completed[INIT_RUN] = {"experiment": _experiment_of(earlier.record), "seed": earlier.record.seed}
    return completed


def _experiment_of(run: Record) -> str:
    """A name that the seeds of one experiment share."""
    name = "python" if run.from_python else experiment_name(run.config)
    return f"{name}-{digest({**run.paired_settings, SOURCE: run.source})}"


def initial_backbone(settings: Settings) -> Any:
    earlier = _earlier(settings)
    backbone = earlier.common_backbone()
    form = earlier.form(backbone.architecture)
    own = {key: settings["data"].get(key, default) for key, default in asdict(Form()).items()}
    if Form(**own) != form:  # one file then gives other pixels, by which it would not be known again
        remember(backbone, lineages(backbone)[backbone]._replace(shape=()))
    return frozen(backbone) if settings["backbone"]["freeze"] else backbone


def _earlier(settings: Settings) -> StoredRun:
    try:
        return StoredRun(settings["init"])
    except SetupError as error:
        raise SetupError(f"init needs a finished run. {error}") from error
