"""Reads a config file together with its comments, which YAML parsers drop."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

import yaml


@dataclass(frozen=True)
class Setting:
    value: str  # as the command line takes it
    meaning: str  # the comment on its line
    note: str = ""  # the comment above it, or above the section that it opens


@dataclass
class ConfigFile:
    description: str = ""
    choices: dict[str, Setting] = field(default_factory=dict)
    settings: dict[str, Setting] = field(default_factory=dict)
    recipes: list[str] = field(default_factory=list)


def read(path: Path, conf: Path) -> ConfigFile:
    """What a file sets, with what it inherits. A setting without a comment keeps its inherited meaning."""
    lines = path.read_text(encoding="utf-8").splitlines()
    header = list(takewhile(lambda line: line.startswith("#"), lines))
    lines[: len(header)] = [""] * len(header)
    entries = {key.value: (key, value) for key, value in yaml.compose("\n".join(lines)).value}
    found = ConfigFile()
    for entry in entries.pop("defaults")[1].value if "defaults" in entries else ():
        if isinstance(entry, yaml.MappingNode):
            for key, setting in _settings(entry.value, lines):
                found.choices[key.removeprefix("override /")] = setting
        elif entry.value.startswith("/recipe/"):
            found.recipes.append(entry.value.removeprefix("/recipe/").partition("@")[0])
        elif entry.value != "_self_":
            name = entry.value.partition("@")[0]
            parent = read((conf if name.startswith("/") else path.parent) / f"{name.lstrip('/')}.yaml", conf)
            found.description = parent.description
            found.choices |= parent.choices
            found.settings |= parent.settings
            found.recipes += parent.recipes
    for key, setting in _settings(list(entries.values()), lines):
        inherited = found.settings.get(key, setting)
        found.settings[key] = replace(setting, meaning=setting.meaning or inherited.meaning)
    own = " ".join(line.removeprefix("# ") for line in header if "@package" not in line)
    found.description = own or found.description
    return found


def _settings(
    entries: list[tuple[yaml.Node, yaml.Node]], lines: list[str], note: str = ""
) -> Iterator[tuple[str, Setting]]:
    for key, value in entries:
        number = key.start_mark.line
        above = takewhile(lambda line: line.lstrip().startswith("#"), reversed(lines[:number]))
        note = " ".join(line.strip().removeprefix("# ") for line in reversed(list(above))) or note
        if isinstance(value, yaml.MappingNode) and value.value:
            yield from ((f"{key.value}.{name}", each) for name, each in _settings(value.value, lines, note))
        else:
            comment = re.search(r" # (.*)", lines[number])
            yield key.value, Setting(_spelt(value), comment[1] if comment else "", note)
        note = ""


def _spelt(node: yaml.Node) -> str:
    if isinstance(node, yaml.SequenceNode):
        return "[" + ",".join(map(_spelt, node.value)) + "]"
    if isinstance(node, yaml.MappingNode):
        return "{" + ",".join(f"{key.value}:{_spelt(value)}" for key, value in node.value) + "}"
    return node.value
