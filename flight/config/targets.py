"""The class that a section's `_target_` names."""

import inspect
from collections.abc import Mapping
from functools import partial
from pkgutil import resolve_name
from typing import Any

from flight.errors import SetupError

_MODELS = {
    f"flight.models.{name}"
    for name in """BYOL BarlowTwins FedSC FedX MoCo MultiTask Orchestra SSD SimCLR SimCLRRotation SimSiam Spectral
    Supervised VICReg""".split()
}


def target(section: Mapping[str, Any], label: str) -> Any:
    """`label` is how the user chose the section, such as "model=mine"."""
    try:
        return resolve_name(section["_target_"])
    except KeyError:
        raise SetupError(f"{label} needs a `_target_`: the class to build.") from None
    except (ImportError, AttributeError, ValueError) as error:
        raise SetupError(
            f"{label} names {section['_target_']}, which cannot be imported ({error}). "
            "Install its module, or put it in or beside the folder given to --config-dir."
        ) from error


def builds(section: Mapping[str, Any], label: str, base: str) -> bool:
    """Whether a section builds the class at the path `base`, or one derived from it.

    flight's own models are told apart without importing them, so that checking settings needs no torch.
    """
    if "_target_" not in section or section["_target_"] in _MODELS:
        return section.get("_target_") == base
    kind = target(section, label)
    return isinstance(kind, type) and issubclass(kind, resolve_name(base))


def is_text_model(section: Mapping[str, Any]) -> bool:
    """A text model names no class, as that follows from each client's task."""
    return "_target_" not in section and "pretrained" in section


def is_own(section: Mapping[str, Any]) -> bool:
    """Whether a section builds something that is not flight's."""
    return not str(section.get("_target_", "flight.")).startswith("flight.")


def signature_of(kind: Any) -> inspect.Signature:
    """What a class or a function takes. Python 3.10 would show an inherited `__new__`, and not the `__init__`."""
    if inspect.isclass(kind) and inspect.isfunction(kind.__init__):
        return inspect.signature(partial(kind.__init__, None))
    return inspect.signature(kind)
