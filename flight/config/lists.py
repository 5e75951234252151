"""`rules=[a,b]` and `callbacks=[c,d]`: any number of parts, each with options of its own.

A list becomes one section, such as {"name": "a+b", "a": {...}, "b": {...}}, whose name keeps the order.
"""

from collections.abc import Mapping
from typing import Any

from flight.config.catalogue import Catalogue
from flight.errors import SetupError


def chosen(group: str, given: Any) -> list[str]:
    """The names in a list, in a mapping from names to options, or of a single part."""
    if isinstance(given, Mapping) and "_target_" in given:
        raise SetupError(
            f"A preset lists {group} in its `defaults`. Write `{group}: [a, b]` below them instead."
        )
    listed = given if isinstance(given, list | Mapping) else [] if given is None else [given]
    names = [str(name) for name in listed]
    if len(set(names)) < len(names):
        raise SetupError(
            f"{group}={given} names a part twice. For a second one, add a file that inherits it in a --config-dir."
        )
    if "name" in names:
        raise SetupError(f"A part of {group} cannot be called `name`. Rename its file.")
    return names


def section(group: str, names: list[str], catalogue: Catalogue) -> dict[str, Any]:
    """The section with each part's defaults."""
    files = {name: catalogue.part(group, name) for name in names}
    parts = {
        name: {key: value for key, value in file.items() if key != "name"} for name, file in files.items()
    }
    return {"name": "+".join(names), **parts}


def options(group: str, given: Any, names: list[str]) -> dict[str, Any]:
    """What a mapping from names to options sets for the parts in `names`, under command-line keys."""
    found: dict[str, Any] = {}
    for name, values in given.items() if isinstance(given, Mapping) else ():
        if not isinstance(values, Mapping | None):
            raise SetupError(f"{group}.{name} is {values!r}: give its options as a mapping, or none.")
        found |= {f"{group}.{name}.{key}": value for key, value in (values or {}).items() if name in names}
    return found


def parts_of(settings: Mapping[str, Any], group: str) -> dict[str, Any]:
    """Each part's settings by its name, in order."""
    return {name: part for name, part in settings.get(group, {}).items() if name != "name"}
