"""The settings of `flight evaluate`, checked without torch."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flight.errors import SetupError, check_choice, check_count, check_positive, check_range, nearest

PROTOCOLS: dict[str, dict[str, Any]] = {
    "knn": {"k": 200, "temperature": 0.1, "layer": "backbone"},
    "linear": {"epochs": 200, "batch_size": 2048, "lr": 3e-3, "min_steps": 1000, "standardize": True},
    "finetune": {"epochs": 100, "batch_size": 128, "lr": 1e-3, "head": "linear", "frozen": False},
}
CHOICES = {
    "layer": ("backbone", "projector"),
    "head": ("linear", "mlp"),
    "split": ("test", "holdout"),
    "accelerator": ("auto", "cpu", "gpu", "cuda", "mps"),
}
# Any other change to a run's own data could make test images of some that it was trained on.
OWN_DATA = {"root", "labelled_root", "cache", "download", "limit", "test_limit"}
# The data settings that are text even if they look like numbers.
TEXT = ("root", "cache", "_column", "background", "encoding")


@dataclass(frozen=True)
class Request:
    """What to evaluate. `options` and `data` hold only what was given. None leaves a choice to the run."""

    protocol: str
    options: dict[str, Any]
    data: dict[str, Any]
    fraction: float | None = None
    round: int | None = None
    split: str = "test"
    name: str | None = None
    overwrite: bool = False
    accelerator: str | None = None
    threads: int | None = None


COMMON = ("fraction", "round", "split", "name", "overwrite", "accelerator", "threads")


def parse(overrides: Sequence[str]) -> Request:
    given: dict[str, str] = {}
    for override in overrides:
        key, _, text = override.partition("=")
        key = "data.name" if key == "data" else key
        if not key or not text:
            raise SetupError(f"{override}: write a setting as KEY=VALUE.")
        if key in given:
            raise SetupError(f"{key} is set twice. Give it once.")
        given[key] = text
    if "protocol" not in given:
        raise SetupError(f"Say how to evaluate: protocol={', protocol='.join(PROTOCOLS)}.")
    check_choice("protocol", protocol := given.pop("protocol"), PROTOCOLS)
    options, data, common = {}, {}, {}
    for key, text in given.items():
        if key.startswith("data."):
            data[key.removeprefix("data.")] = _data_value(key, text)
        elif key in PROTOCOLS[protocol]:
            options[key] = _checked(key, text)
        elif key in COMMON:
            common[key] = _checked(key, text)
        else:
            known = [*PROTOCOLS[protocol], *COMMON, "data"]
            raise SetupError(
                f"{key} is not a setting of protocol={protocol}.{nearest(key, known)} "
                f"Settings: {', '.join(known)}."
            )
    if fixed := sorted(data.keys() & {"size", "channels"}):
        raise SetupError(
            f"data.{fixed[0]} is fixed by the backbone, and images are brought to it. Leave it out."
        )
    if "name" not in data and (fixed := sorted(data.keys() - OWN_DATA)):
        raise SetupError(
            f"data.{fixed[0]} needs data=NAME. Of a run's own data, only these can change: "
            f"{', '.join(sorted(OWN_DATA))}."
        )
    return Request(protocol, options, data, **common)


def _checked(key: str, text: str) -> Any:
    value = _value(text)
    if key == "name":
        if not re.fullmatch(r"[A-Za-z][\w.-]*", text, re.ASCII):
            raise SetupError(f"name={text}: start with a letter, and use letters, digits, _ . and -.")
        return text
    if key in CHOICES:
        check_choice(key, value, CHOICES[key])
    elif key in ("standardize", "frozen", "overwrite"):
        if not isinstance(value, bool):
            raise SetupError(f"{key}={text}: use true or false.")
    elif key in ("lr", "temperature", "fraction"):
        check_positive(key, value)
        if key == "fraction":
            check_range(key, value, 0, 1)
    else:
        check_count(key, value, least=0 if key in ("round", "min_steps") else 1)
    return value


def _data_value(key: str, text: str) -> Any:
    if text == "null" or not key.endswith(TEXT):
        return _value(text)
    return os.path.abspath(os.path.expanduser(text)) if key.endswith("root") else text


def _value(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return {"true": True, "false": False, "null": None}.get(text.lower(), text)
