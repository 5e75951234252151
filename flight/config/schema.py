"""The types of the built-in settings. Constructors check their ranges, and annotations those of a user's parts."""

import os
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from flight.config.catalogue import Catalogue
from flight.config.targets import is_own
from flight.errors import SetupError, check_count, check_range, nearest
from flight.errors.limits import check_path, check_rounds
from flight.errors.types import check_type
from flight.runfolder.settings import flatten

Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Amount = Annotated[float, Field(ge=0)]


class _Section(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Local(_Section):
    epochs: Count | None
    steps: Count | None
    batch_size: Count
    drop_last: bool
    accumulate: Count
    optimizer: Literal["sgd", "adam", "adamw"]
    lr: Positive
    momentum: Amount
    weight_decay: Amount
    schedule: Literal["constant", "cosine", "linear", "exponential"]
    schedule_rounds: Count | None
    warmup: Amount
    decay: Positive
    clip_norm: Positive | None
    keep_optimizer: bool
    keep_statistics: bool
    loop: Literal["auto", "lightning", "lean", "graph"]
    compile: bool
    lanes: Count | None
    count: Literal["visit", "run"] | None
    stack: Count | None


class _KNN(_Section):
    enabled: bool | None
    k: Count
    temperature: Positive
    layer: Literal["backbone", "projector"]


class _EarlyStopping(_Section):
    patience: Count | None
    monitor: str
    min_delta: Amount
    mode: Literal["max", "min"] | None


class _Save(_Section):
    every: Count | None
    predictor: bool


class _Wandb(_Section):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str | None
    entity: str | None
    group: str | None
    name: str | None
    tags: list[str] | None
    artifact: bool


class _Settings(_Section):
    clients: Count | None
    clients_per_round: Count | Annotated[float, Field(gt=0, le=1)] | None
    labelled: Annotated[float, Field(gt=0, le=1)] | None
    rounds: Whole
    seed: Whole
    non_finite: Literal["auto", "stop", "exclude"]
    send_frozen: bool | None = None
    init: str | None = None
    local: _Local
    evaluate_every: Count
    evaluate: list[Literal["knn", "linear", "finetune"]]
    knn: _KNN
    early_stopping: _EarlyStopping
    save: _Save
    workers: Count
    threads: Count
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"]
    precision: Literal["32-true", "bf16-mixed", "16-mixed"]
    deterministic: bool
    cache_mb: Whole
    progress: bool
    output: str | None
    wandb: _Wandb


# A built-in choice's setting has the type of its default, except for these.
_DECLARED: dict[str, dict[str, Any]] = {
    "data": {
        **dict.fromkeys(("root", "labelled_root", "images", "cache", "encoding", "group_column"), str | None),
        **dict.fromkeys(("path_column", "label_column", "client_column", "split_column"), str | None),
        **dict.fromkeys(("limit", "test_limit", "size", "channels", "assign_tokens"), int | None),
        "extension": str | None,
        "literal": bool | None,
        **dict.fromkeys(("pixel_min", "pixel_max"), float | None),
        **dict.fromkeys(("sources", "tasks"), dict[str, Any] | None),
    },
    "partition": {"sizes": Literal["equal"] | list[int] | None, "unseen": int | str | list[str | int] | None},
    "model": {**dict.fromkeys(("hidden", "out", "probe_tokens"), int | None), "class_weights": str | None},
    "backbone": {
        "widths": list[int] | None,
        **dict.fromkeys(("init", "arch", "weights", "norm"), str | None),
        **dict.fromkeys(("mean", "std"), list[float] | None),
        "freeze": bool | None,
    },
    "update": {"scaler": float | None, "tau": float | None, "selective": bool | None},
    "aggregator": {
        **dict.fromkeys(
            ("assign_rounds", "assign_steps", "assign_batch_size", "assign_accumulate"), int | None
        ),
        "keep": int | None,
        "objectives": list[str] | None,
        "top_k": int | list[int] | dict[str, int] | None,
    },
    "rules": dict.fromkeys(("hidden", "out", "width"), int | None),
    "byzantine": {"clients": int | list[int], "classes": int | None, "scale": float | Literal["auto"]},
    "personal": {"epochs": int | None, "head": str | None},
    "conditions": {"step_seconds": float | list[float], "deadline": float | None},
    "privacy": dict.fromkeys(("noise_multiplier", "epsilon"), float | None),
}


def checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with each number in its proper type, so that lr=1 and lr=1.0 are one experiment."""
    try:
        settings = {**settings, **_Settings.model_validate(settings).model_dump()}
    except ValidationError as error:
        fault = error.errors()[0]
        path = [str(part) for part in fault["loc"] if isinstance(part, str)]
        key = ".".join(path[: 2 if isinstance(settings.get(path[0]), Mapping) else 1])
        words = fault.get("ctx", {}).get("expected", "").split("'")[1::2]
        hint = nearest(str(fault["input"]), words)
        raise SetupError(f"{key}={fault['input']}: {fault['msg'].replace('Input', 'it')}.{hint}") from None
    check_rounds(
        settings["rounds"], may_stop=bool(settings["early_stopping"]["patience"] or "callbacks" in settings)
    )
    if settings["send_frozen"]:  # the default, under which a run has one name however it is spelt
        settings = {**settings, "send_frozen": None}
    if settings["init"] is not None:
        check_path("init", settings["init"])
        settings = {**settings, "init": os.path.abspath(os.path.expanduser(settings["init"]))}
    if settings["backbone"].get("freeze") is False and not is_own(settings["backbone"]):  # as by default
        settings = {**settings, "backbone": {**settings["backbone"], "freeze": None}}
    if settings["backbone"].get("norm") == "batch" and not is_own(settings["backbone"]):  # likewise
        settings = {**settings, "backbone": {**settings["backbone"], "norm": None}}
    if settings["output"] is not None:
        check_path("output", settings["output"])
    for key, value in flatten(settings).items():
        if key.partition(".")[0] in _Settings.model_fields:
            _check_size(key, value)
    return settings


def typed_section(path: str, section: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A group's or a listed part's settings, checked as far as that is possible without importing its class."""
    for key in defaults if not is_own(section) else ():
        _check_built_in(f"{path}.{key}", section[key], _built_in_types(path.partition(".")[0]).get(key, Any))
    return {
        **section,
        **{key: _like(f"{path}.{key}", section[key], value) for key, value in defaults.items()},
    }


def _like(key: str, value: Any, default: Any) -> Any:
    """Check a group's setting against the type of its default. A list, null or auto may replace a number."""
    if value is None or default is None:
        return value
    if isinstance(default, bool):
        wanted = None if isinstance(value, bool) else "true or false"
    elif isinstance(default, int | float):
        wanted = "a number" if isinstance(value, bool | str | dict) and value != "auto" else None
    elif isinstance(default, list):
        wanted = None if isinstance(value, list) else "a list such as [a,b]"
    else:
        wanted = None
    if wanted:
        raise SetupError(f"{key}={value}: it should be {wanted}.")
    return float(value) if isinstance(default, float) and isinstance(value, int) else value


@cache
def _built_in_types(group: str) -> dict[str, Any]:
    """From flight's own files, since a user's may give a built-in class any default, such as 1 for 1.0."""
    catalogue = Catalogue()
    groups = {"rules": ("update", group), "callbacks": ("byzantine", group)}.get(group, (group,))
    types: dict[str, Any] = {}
    for each in groups:
        for choice in catalogue.files[each]:
            types |= {
                key: type(value)
                for key, value in catalogue.fixed_by(each, choice).items()
                if key != "name" and value is not None
            }
        types |= _DECLARED.get(each, {})
    return types


def _check_built_in(key: str, value: Any, kind: Any) -> None:
    if type(value) is int and bool in (kind, *get_args(kind)):
        raise SetupError(f"{key}={value}: use true or false.")
    check_type(key, value, kind)
    for item in value if isinstance(value, list) else [value]:
        _check_size(key, item)
    if isinstance(value, str) and key.endswith(("root", "images", "cache")):
        check_path(key, value)


def _check_size(key: str, value: Any) -> None:
    if type(value) is int and not 0 >= value > -(2**63):
        check_count(key, value, least=0)
    elif type(value) is float and value > 0:
        check_range(key, value, 0)
