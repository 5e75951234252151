"""Every public name says what it is for, and explains each of its arguments."""

import inspect
import pydoc
import re

import pytest

import flight
from tools.public import MADE_BY_FLIGHT, MODULES, explained, exports, is_flights, members


def arguments(value):
    if isinstance(value, type):
        value = value.__init__
    found = inspect.signature(value).parameters if inspect.isfunction(value) else ()
    return set(found) - {"self", "cls"}


def faults(label, value, expected):
    if not (value.__doc__ or "").strip():
        return [f"{label} has no docstring"]
    given = explained(value.__doc__).keys()
    return [
        *(f"{label} does not explain {name}" for name in sorted(expected - given)),
        *(f"{label} explains {name}, which it does not take" for name in sorted(given - expected)),
    ]


def faults_of_name(name, value):
    if name in MADE_BY_FLIGHT:  # its arguments are private
        return faults(name, value, explained(value.__doc__ or "").keys())
    return faults(name, value, arguments(value))


def faults_of_members(cls):
    """An override may leave the explaining to flight's base class, or to torch or Lightning."""
    found = []
    for owner, name, function in members(cls):
        bases = [base for base in owner.__mro__[1:] if name in vars(base)]
        told = any(not is_flights(base) or getattr(base, name).__doc__ for base in bases)
        if function.__doc__ or not told or (name == "forward" and not any(map(is_flights, bases))):
            found += faults(f"{owner.__name__}.{name}", function, arguments(function))
    return found


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_and_method_explains_its_arguments(module):
    found = []
    for name, value in exports(module).items():
        found += faults_of_name(name, value)
        found += faults_of_members(value) if isinstance(value, type) else []
    assert found == []


def test_the_check_finds_each_kind_of_gap():
    class Careless(flight.Callback):
        """A callback.

        Args:
            rate: How fast it goes.
            speed: What the rate was once called.
        """

        __module__ = "flight.careless"

        def __init__(self, rate, size): ...
        def on_round_end(self, round): ...
        def silent(self): ...
        def vague(self, round):
            """Look at the round."""

    class Heir(Careless):
        pass

    assert faults_of_name("Careless", Careless) + faults_of_members(Careless) == [
        "Careless does not explain size",
        "Careless explains speed, which it does not take",
        "Careless.silent has no docstring",
        "Careless.vague does not explain round",
    ]
    assert faults_of_name("Heir", Heir) == ["Heir has no docstring"]


def test_help_opens_with_the_public_names_and_packages_each_with_a_line():
    opening = pydoc.plain(pydoc.render_doc(flight)).partition("\nPACKAGE CONTENTS")[0]
    listed = re.findall(r"^ {8}(\w+) {2,}\S", opening, re.M)
    packages = {module.split(".")[1] for module in MODULES if module != "flight"}
    assert sorted(listed) == sorted([*flight.__all__, *packages])
