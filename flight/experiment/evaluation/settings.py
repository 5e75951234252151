"""The settings of `flight evaluate`, checked without torch."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from flight.config.overrides import parse as parse_words
from flight.errors import SetupError, check_choice, nearest

# A description ends the message that refuses a value.
Count = Annotated[int, Field(ge=1, description="use a whole number, 1 or more")]
Whole = Annotated[int, Field(ge=0, description="use a whole number, 0 or more")]
Positive = Annotated[float, Field(gt=0, description="use a finite number above 0")]
Share = Annotated[float, Field(gt=0, le=1, description="use a share from 0 to 1 that is above 0")]
Flag = Annotated[bool, Field(description="use true or false")]
Name = Annotated[
    str,
    Field(
        pattern="^[A-Za-z][A-Za-z0-9_.-]*$",
        description="start with a letter, and use letters, digits, _ . and -",
    ),
]


class _Common(BaseModel):
    """The settings of every protocol. The defaults here are never read: `Request` has those."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="forbid")

    fraction: Share = 1
    round: Whole = 0
    split: Literal["test", "holdout"] = "test"
    name: Name = ""
    overwrite: Flag = False
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    threads: Count = 1


class _KNN(_Common):
    k: Count = 200
    temperature: Positive = 0.1
    layer: Literal["backbone", "projector"] = "backbone"


class _Linear(_Common):
    epochs: Count = 200
    batch_size: Count = 2048
    lr: Positive = 3e-3
    min_steps: Whole = 1000
    standardize: Flag = True


class _Finetune(_Common):
    epochs: Count = 100
    batch_size: Count = 128
    lr: Positive = 1e-3
    head: Literal["linear", "mlp"] = "linear"
    frozen: Flag = False


_MODELS: dict[str, type[_Common]] = {"knn": _KNN, "linear": _Linear, "finetune": _Finetune}
COMMON = tuple(_Common.model_fields)
PROTOCOLS: dict[str, dict[str, Any]] = {
    protocol: {key: field.default for key, field in model.model_fields.items() if key not in COMMON}
    for protocol, model in _MODELS.items()
}
# Any other change to a run's own data could make test images of some that it was trained on.
OWN_DATA = {"root", "labelled_root", "cache", "download", "limit", "test_limit", "images", "literal"}
# The settings that are text even if they look like numbers, lists or comments.
TEXT = re.compile(r"name|data\..*(root|images|cache|_column|background|encoding)")
# Hydra leaves a number with leading zeros as text, and the files of saved rounds are numbered that way.
_LEADING_ZEROS = re.compile(r"(=[+-]?)0+(?=\d)")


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
    backbone: Any = None  # a module that is built like the run's


def parse(overrides: Sequence[str]) -> Request:
    given: dict[str, Any] = {}
    for word in overrides:
        plain = word if TEXT.fullmatch(word.partition("=")[0]) else _LEADING_ZEROS.sub(r"\1", word)
        [(key, value)] = parse_words([plain], verbatim=TEXT, remedy="Evaluate with one at a time.").items()
        key = "data.name" if key == "data" else key
        if value == "":
            raise SetupError(f"{word}: write a setting as KEY=VALUE.")
        if key in given:
            raise SetupError(f"{key} is set twice. Give it once.")
        given[key] = _text(key, value) if TEXT.fullmatch(key) else value
    if "protocol" not in given:
        raise SetupError(f"Say how to evaluate: protocol={', protocol='.join(PROTOCOLS)}.")
    check_choice("protocol", protocol := given.pop("protocol"), PROTOCOLS)
    data = {key.removeprefix("data."): given.pop(key) for key in list(given) if key.startswith("data.")}
    _check(protocol, given)
    if fixed := sorted(data.keys() & {"size", "channels"}):
        raise SetupError(
            f"data.{fixed[0]} is fixed by the backbone, and images are brought to it. Leave it out."
        )
    if "name" not in data and (fixed := sorted(data.keys() - OWN_DATA)):
        raise SetupError(
            f"data.{fixed[0]} needs data=NAME. Of a run's own data, only these can change: "
            f"{', '.join(sorted(OWN_DATA))}."
        )
    # The values as given, not the model's: lr=1 is stored with a score as 1, not as 1.0.
    options = {key: given.pop(key) for key in list(given) if key not in COMMON}
    return Request(protocol, options, data, **given)


def _text(key: str, text: str) -> str | None:
    if text == "null" and key != "name":
        return None
    return os.path.abspath(os.path.expanduser(text)) if key.endswith("root") else text


def _check(protocol: str, given: dict[str, Any]) -> None:
    model = _MODELS[protocol]
    try:
        model.model_validate(given)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        if key not in model.model_fields:
            known = [*PROTOCOLS[protocol], *COMMON, "data"]
            raise SetupError(
                f"{key} is not a setting of protocol={protocol}.{nearest(key, known)} "
                f"Settings: {', '.join(known)}."
            ) from None
        field = model.model_fields[key]
        if get_origin(field.annotation) is Literal:
            check_choice(key, given[key], get_args(field.annotation))
        raise SetupError(f"{key}={given[key]}: {field.description}.") from None
