"""The config files that ship with flight, and those in the user's folders."""

import json
import os
import sys
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from flight.errors import SetupError, check_choice
from flight.runfolder.settings import flatten

_ALWAYS = (
    "data",
    "partition",
    "model",
    "backbone",
    "augment",
    "update",
    "aggregator",
    "sampler",
    "byzantine",
)
OPTIONAL = (
    "personal",
    "conditions",
    "compression",
    "privacy",
)  # groups whose `name` is null while they are off
GROUPS = _ALWAYS + OPTIONAL
PRESETS = ("experiment", "method")
LISTS = ("rules", "callbacks")  # groups of which any number of files may be chosen
_PACKAGE = Path(__file__).parents[1]
# A wheel has conf/ inside the package, and a checkout beside it.
BUILT_IN = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


class Catalogue:
    def __init__(self, folders: Sequence[str | os.PathLike[str]] = ()) -> None:
        self.folders = [Path(folder).expanduser().resolve() for folder in folders]
        self.files: dict[str, dict[str, Path]] = {group: {} for group in GROUPS + LISTS + PRESETS}
        for folder in (BUILT_IN, *self.folders):
            found = [
                (group, path) for group in self.files for path in sorted(folder.glob(f"{group}/[!.]*.yaml"))
            ]
            if not found:
                raise SetupError(
                    f"--config-dir {folder} has no configs. They lie in a folder named after their group, "
                    "as in experiment/mine.yaml or aggregator/mine.yaml."
                )
            for group, path in found:
                if self.files[group].setdefault(path.stem, path) != path:
                    raise SetupError(
                        f"{path} is hidden by {self.files[group][path.stem]}. Give it another name."
                    )

    def make_importable(self) -> None:
        """Let a user's `_target_` name a module that lies in, or beside, a config folder."""
        for place in (place for folder in self.folders for place in (folder, folder.parent)):
            if str(place) not in sys.path:
                sys.path.append(str(place))

    def compose(self, choices: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The merged files with their interpolations unresolved, and the choice that each group ended up with."""
        for group, choice in choices.items():
            if choice is not None or group in GROUPS:
                check_choice(group, choice, self.files[group])
                if group in PRESETS:
                    _check_header(self.files[group][choice])
        return self._merged([f"{group}={choice}" for group, choice in choices.items() if choice is not None])

    def part(self, group: str, choice: str) -> dict[str, Any]:
        """One file of a list's group, merged with those that it inherits."""
        check_choice(group, choice, self.files[group])
        return self._merged([f"+{group}@part={choice}"])[0].get("part", {})

    def _merged(self, overrides: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        if self.folders:
            paths = [f"file://{folder.as_posix()}" for folder in self.folders]
            overrides.append(f"hydra.searchpath={json.dumps(paths, ensure_ascii=False)}")
        edits = tuple(path.stat().st_mtime_ns for folder in self.folders for path in folder.rglob("*.yaml"))
        return deepcopy(_compose(tuple(overrides), edits))

    def fixed_by(self, group: str, choice: str) -> dict[str, Any]:
        """The choices and the values that a preset's own file sets, under their command-line keys."""
        content = _read(self.files[group][choice])
        entries = (entry for entry in content.pop("defaults", ()) if isinstance(entry, dict))
        chosen = {key.removeprefix("override /"): value for entry in entries for key, value in entry.items()}
        return {**chosen, **flatten(content)}

    def keys_of(self, group: str) -> set[str]:
        """The keys that any of a group's choices has."""
        return {key for path in self.files[group].values() for key in _read(path)}


@lru_cache(maxsize=256)
def _compose(overrides: tuple[str, ...], edits: tuple[int, ...]) -> tuple[Any, dict[str, Any]]:
    """Cached until a user's file is edited, since Hydra is slow and the cells of a sweep repeat their choices."""
    try:
        with initialize_config_dir(str(BUILT_IN), version_base="1.3"):
            config = compose("config", list(overrides), return_hydra_config=True)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        reason = str(error).partition("Config search path")[0].strip()
        raise SetupError(
            f"The config files for {' '.join(overrides)} cannot be combined: {reason}"
        ) from error
    made = {group: config.hydra.runtime.choices.get(group) for group in GROUPS + PRESETS}
    with open_dict(config):
        del config["hydra"]
    return OmegaConf.to_container(config), made


def _check_header(path: Path) -> None:
    """Without this line Hydra would nest a preset's settings under its group's name."""
    comments = takewhile(lambda line: line.strip()[:1] in b"#", path.read_bytes().splitlines())
    if not any(b"@package _global_" in line for line in comments):
        raise SetupError(
            f"{path} must begin with the line `# @package _global_`, with no `---` or byte-order mark before it."
        )


def _read(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise SetupError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    return content if isinstance(content, dict) else {}
