"""The public names of flight, and what their docstrings say."""

import inspect
import re
from collections.abc import Iterator
from functools import cache, cached_property
from importlib import import_module
from typing import Any

PACKAGES = """aggregators analysis data data.pictures errors evaluation evaluation.finetune evaluation.linear faults
compression conditions functional models privacy rules samplers text tracking""".split()
MODULES = ["flight", *(f"flight.{package}" for package in PACKAGES)]
# The constructors of these are private.
MADE_BY_FLIGHT = "Plan Run Round Visit Weights Result Partition Runs Table Interrupted Experiment".split()


def exports(module: str) -> dict[str, Any]:
    namespace = import_module(module)
    return {name: getattr(namespace, name) for name in namespace.__all__}


def members(cls: type) -> Iterator[tuple[type, str, Any]]:
    """Each public method and property that flight gives a class, with the class that defines it."""
    for name in dict.fromkeys(name for owner in cls.__mro__ for name in vars(owner)):
        owner = next(owner for owner in cls.__mro__ if name in vars(owner))
        function = _function(vars(owner)[name])
        if function and is_flights(owner) and (name == "__call__" or not name.startswith("_")):
            yield owner, name, function


def own_members(value: Any) -> dict[str, Any]:
    """A class's documented members, without those that it inherits from another public class."""
    if not isinstance(value, type):
        return {}
    elsewhere = {owner for base in value.__mro__[1:] if base in _classes() for owner in base.__mro__}
    return {name: each for owner, name, each in members(value) if each.__doc__ and owner not in elsewhere}


@cache
def _classes() -> set[type]:
    return {value for module in MODULES for value in exports(module).values() if isinstance(value, type)}


def _function(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    if isinstance(member, cached_property):
        return member.func
    member = getattr(member, "__func__", member)
    return member if inspect.isfunction(member) else None


def is_flights(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "flight"


def summary(value: Any) -> str:
    """The first paragraph of a docstring, on one line."""
    return " ".join(inspect.cleandoc(value.__doc__ or "").partition("\n\n")[0].split())


def explained(docstring: str, section: str = "Args") -> dict[str, str]:
    """The entries in one section of a docstring in Google's style."""
    body = "".join(re.findall(rf"^{section}:\n((?:    .*\n?)+)", inspect.cleandoc(docstring), re.M))
    entries = re.findall(r"^    \**(\w+): (\S.*(?:\n     .*)*)", body, re.M)
    return {name: " ".join(text.split()) for name, text in entries}
