"""A data setting that lists several data sets, each with its number of clients."""

from collections.abc import Collection, Mapping
from typing import Any

from flight.errors import SetupError, check_count, nearest
from flight.experiment.parts import Settings


def checked_entries(settings: Settings, key: str, known: Collection[str]) -> dict[str, dict[str, Any]]:
    """The data sets under `data.<key>`. Clients are numbered by their names, whatever order they were written in."""
    entries = settings["data"][key]
    if not isinstance(entries, Mapping) or not entries or not all(isinstance(name, str) for name in entries):
        raise SetupError(
            f"data.{key}={entries}: give each data set a name and its settings, as in "
            "{first: {clients: 2}, second: {clients: 3}}. The presets atc_mixed and atc_text are examples."
        )
    for name, entry in entries.items():
        given = entry if isinstance(entry, Mapping) else {}
        for odd in sorted(given.keys() - {"clients", *known}):
            raise SetupError(f"data.{key}.{name}.{odd} is unknown.{nearest(odd, ['clients', *known])}")
        check_count(f"data.{key}.{name}.clients", given.get("clients"))
    total = sum(entry["clients"] for entry in entries.values())
    if settings["clients"] not in (None, total):
        raise SetupError(
            f"clients={settings['clients']}, but data.{key} adds up to {total}. Set clients={total}."
        )
    return {name: dict(entries[name]) for name in sorted(entries)}
