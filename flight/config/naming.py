"""Names for an experiment and for its runs' folders."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flight.config.catalogue import OPTIONAL
from flight.runfolder.settings import INIT_RUN, WEIGHTS_HASH, digest

_UNREMARKABLE = {"update": "replace", "aggregator": "fedavg", "sampler": "uniform", "byzantine": "none"}


def experiment_name(settings: Mapping[str, Any]) -> str:
    """From the choices alone, so that the same settings get the same name however they were reached."""
    groups = ("model", *_UNREMARKABLE, *OPTIONAL, "data", "partition")
    names = {group: settings[group]["name"] for group in groups if group in settings}
    chosen = [name for group, name in names.items() if name != _UNREMARKABLE.get(group)]
    return re.sub(r"[^\w.-]", "_", "-".join(chosen))


def group_name(settings: Mapping[str, Any]) -> str:
    """What an experiment's seeds share."""
    if earlier := settings.get(INIT_RUN):
        settings = {**settings, "init": earlier["experiment"]}
    varying = ("seed", WEIGHTS_HASH) if earlier else ("seed",)
    return f"{experiment_name(settings)}-{digest(settings, without=varying)}"


def run_folder(settings: Mapping[str, Any], sweep: bool = False) -> Path:
    output = None if settings["output"] is None else Path(settings["output"]).expanduser()
    if output is not None and not sweep:
        return output
    return (output or Path("runs")) / f"{experiment_name(settings)}-seed{settings['seed']}-{digest(settings)}"
