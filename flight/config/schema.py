"""The types of the settings that belong to no group. Constructors check the rest."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from flight.errors import SetupError, nearest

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
    project: str
    entity: str | None
    group: str | None
    name: str | None
    tags: list[str]
    artifact: bool


class _Settings(_Section):
    clients: Count | None
    clients_per_round: Count | Annotated[float, Field(gt=0, le=1)] | None
    rounds: Whole
    seed: Whole
    non_finite: Literal["auto", "stop", "exclude"]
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


def checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings with each number in its proper type, so that lr=1 and lr=1.0 are one experiment."""
    try:
        return {**settings, **_Settings.model_validate(settings).model_dump()}
    except ValidationError as error:
        fault = error.errors()[0]
        path = [str(part) for part in fault["loc"] if isinstance(part, str)]
        key = ".".join(path[: 2 if isinstance(settings.get(path[0]), Mapping) else 1])
        words = fault.get("ctx", {}).get("expected", "").split("'")[1::2]
        hint = nearest(str(fault["input"]), words)
        raise SetupError(f"{key}={fault['input']}: {fault['msg'].replace('Input', 'it')}.{hint}") from None


def typed_like(key: str, value: Any, default: Any) -> Any:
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
