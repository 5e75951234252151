"""What has been released stays. Run this file as a module to add new names to public.json."""

import json
from importlib import import_module
from pathlib import Path

from flight.config.catalogue import GROUPS, LISTS, Catalogue
from flight.config.targets import signature_of
from flight.runfolder.settings import flatten
from tools.public import MADE_BY_FLIGHT, MODULES

RELEASED = Path(__file__).with_name("public.json")


def interface():
    """Each public name with its arguments, each group with its choices, and each choice with its keys."""
    found = {}
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            unchecked = name in MADE_BY_FLIGHT or name.endswith("Error")
            found[f"{module.__name__}.{name}"] = [] if unchecked else list(signature_of(value).parameters)
    catalogue = Catalogue()
    found["settings"] = list(flatten(catalogue.compose({})[0]))
    for group, files in catalogue.files.items():
        found[f"{group}="] = list(files)
        for choice in files if group in GROUPS else ():
            found[f"{group}={choice}"] = [
                key for key in catalogue.fixed_by(group, choice) if key != "_target_"
            ]
        for choice in files if group in LISTS else ():
            found[f"{group}={choice}"] = [key for key in catalogue.part(group, choice) if key != "_target_"]
    return found


def test_no_released_name_argument_or_setting_is_gone():
    now, released = interface(), json.loads(RELEASED.read_text())
    assert released.keys() - now.keys() == set()
    assert {name: gone for name, entries in released.items() if (gone := set(entries) - set(now[name]))} == {}


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(entries)}" for name, entries in interface().items())
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
