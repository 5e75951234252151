"""What a run must have in common with a checkpoint to continue from it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from flight.core.batches import fingerprint, inherited_fingerprint, outgrew_fingerprint
from flight.core.describe import (
    Describer,
    abridged,
    beside,
    content_hash,
    describe,
    layer_attributes,
    outline,
    stored_name,
)
from flight.core.flavours import is_a
from flight.core.weights import named_tensors
from flight.errors import SetupError
from flight.runfolder.settings import WEIGHTS_HASH, WEIGHTS_PLACES, differences, essential

# The data's fingerprint stands in for where they lie, and the checkpoint holds the schedule's length.
_NOT_COMPARED = ("rounds", "local.schedule_rounds", "data.root", "data.labelled_root")
_SCORED = "scored on "
_SERVED = ", as a subclass or wrapper serves them"  # runs of version 0.1.0 lack these keys
_BASE_ATTRIBUTES = frozenset(vars(LightningModule()))
_SCHEDULER_DEFAULTS = {"verbose": False, "_is_initial": False}  # each is in some versions of torch only


def describe_module(model: LightningModule) -> dict[str, Any]:
    """A module's name, hyperparameters, public attributes, layers and optimiser settings."""
    # The values of its tensors are where a run starts from, and no setting. So are the parameters of a module
    # among the hyperparameters, from which it was built.
    parts = [*model.modules(), *named_tensors(model).values()]
    for value in model.hparams.values():
        parts += value.parameters() if isinstance(value, nn.Module) else ()
    within = Describer(parts, known_kind=type(model))
    hyperparameters, attributes = (within(values) for values in _public(model))
    found = {**_structure(model), "optimizer": within(_optimizer(model, functions=True))}
    if inside := _inside_layers(model, within):
        found["layer_settings"] = abridged(inside)
    return beside(beside(hyperparameters, attributes), found)


def outline_module(model: LightningModule) -> dict[str, Any]:
    """The same as version 0.1.0 recorded it."""
    hyperparameters, attributes = _public(model)
    optimizer = _optimizer(model, functions=False)
    return outline({**hyperparameters, **attributes, **_structure(model), "optimizer": optimizer})


def _public(model: LightningModule) -> list[dict[str, Any]]:
    attributes = {key: value for key, value in vars(model).items() if key not in _BASE_ATTRIBUTES}
    return [
        {key: value for key, value in values.items() if not key.startswith("_")}
        for values in (model.hparams, attributes)
    ]


def _structure(model: LightningModule) -> dict[str, str]:
    shapes = [
        (name, tuple(t.shape), str(t.dtype), t.requires_grad) for name, t in named_tensors(model).items()
    ]
    layers = [
        (
            stored_name(type(layer)),
            {key: value for key, value in vars(layer).items() if _is_setting(key, value)},
        )
        for layer in list(model.modules())[1:]
    ]
    return {"name": stored_name(type(model)), "layers": content_hash(shapes, layers)}


def _is_setting(key: str, value: Any) -> bool:
    return not key.startswith("_") and isinstance(value, bool | int | float | str | tuple)


def _inside_layers(model: LightningModule, within: Describer) -> dict[str, Any]:
    """The layers' settings that their hash does not cover. Most modules have none."""
    found = {}
    for path, layer in list(model.named_modules())[1:]:
        base = _BASE_ATTRIBUTES if is_a(layer, "LightningModule") else ()
        values = layer_attributes(layer) | ({"hparams": layer.hparams} if base else {})
        for key, value in values.items():
            described = None if key in base else within(value)
            if described not in (None, [], {}) and not (
                _is_setting(key, value) and described == outline(value)
            ):
                found[f"{path}.{key}"] = described
    return found


def _optimizer(model: LightningModule, functions: bool) -> Any:
    def reduced(value: Any) -> Any:
        if hasattr(value, "param_groups"):
            groups = [{k: v for k, v in group.items() if k != "params"} for group in value.param_groups]
            return {"name": type(value).__name__, **(groups[0] if len(groups) == 1 else {"groups": groups})}
        if isinstance(value, Mapping):
            return {key: reduced(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [reduced(item) for item in value]
        if not hasattr(value, "state_dict"):
            return value
        left_out = {key: item for key, item in vars(value).items() if functions and _holds_function(item)}
        return {"name": type(value).__name__, **value.state_dict(), **reduced(left_out)}

    try:
        return reduced(model.configure_optimizers())
    except Exception:  # it may need a Trainer; any real fault shows in the first visit
        return None


def _holds_function(value: Any) -> bool:
    """A scheduler's `state_dict` leaves its functions out."""
    if isinstance(value, list | tuple):
        return any(map(_holds_function, value))
    return (
        any(map(_holds_function, vars(value).values())) if isinstance(value, LRScheduler) else callable(value)
    )


def fingerprints(data: Sequence[Any], scored: Mapping[str, Sequence[Any]]) -> dict[str, str]:
    """Of the clients' data, and of each kind of evaluation data."""
    sets = {"clients' data": data, **{_SCORED + name: parts for name, parts in scored.items()}}
    prints = {name: content_hash(*map(inherited_fingerprint, parts)) for name, parts in sets.items()}
    for name, parts in sets.items():
        prints[name + _SERVED] = content_hash(
            [outgrew_fingerprint(part) and fingerprint(part) for part in parts]
        )
    return prints


def identity(config: Mapping[str, Any], prints: Mapping[str, str]) -> dict[str, Any]:
    """Described settings under dotted keys, with the data's fingerprints."""
    moved = WEIGHTS_PLACES if WEIGHTS_HASH in essential(config) else ()
    return {**essential(config, without=_NOT_COMPARED + moved), **prints}


def check_identity(
    old: Mapping[str, Any], new: Mapping[str, Any], folder: Path, other_versions: Sequence[str] = ()
) -> None:
    """Evaluation data may be added or left out, but not exchanged.

    `other_versions` says which of Python and the libraries have changed, as they too can cause a difference.
    """
    optional = {key for key in old.keys() ^ new.keys() if key.startswith(_SCORED) or key.endswith(_SERVED)}
    old, new = ({key: value for key, value in side.items() if key not in optional} for side in (old, new))
    if lines := differences(_without_new_defaults(new, old, {}), _without_new_defaults(old, new, {})):
        listed = "".join(f"\n  {line}" for line in lines)
        if (
            new.get("data.name") in ("folder", "manifest")
            and not any(line.startswith(("data.", "partition.", "seed")) for line in lines)
            and any(line.startswith((_SCORED, "clients' data")) for line in lines)
        ):
            listed += (
                "\nIf the files are as they were, an earlier release read them as data.literal=true does."
            )
        if other_versions:
            listed += (
                f"\nIf you changed none of these, the cause is another version ({'; '.join(other_versions)}), "
                "under which the same optimiser, scheduler, layer or lambda may look different."
            )
        raise SetupError(
            f"{folder} holds a run with other settings or data:{listed}\n"
            "Go back to those to continue it, or name another `output` to start a new run. "
            "To replace it, use overwrite=True or --overwrite."
        )


def _without_new_defaults(old: Any, new: Any, defaults: Mapping[str, Any]) -> Any:
    """`new` without the keys of optimisers and schedulers that only its torch has, if they are at their defaults."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [_without_new_defaults(a, b, defaults) for a, b in zip(old, new, strict=True)]
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    kept = {}
    for key, value in new.items():
        section, dot, option = key.rpartition(".")
        known = _torch_defaults(str(new.get(f"{section}{dot}name"))) or defaults
        if f"{section}{dot}last_epoch" in new:
            known = _SCHEDULER_DEFAULTS
        if key in old:
            kept[key] = _without_new_defaults(old[key], value, known)
        elif option not in known or known[option] != value:
            kept[key] = value
    return kept


def _torch_defaults(name: str) -> dict[str, Any]:
    kind = vars(torch.optim).get(name)
    if not (isinstance(kind, type) and torch.optim.Optimizer in kind.__mro__[1:]):
        return {}
    implied = {"decoupled_weight_decay": name == "AdamW"}  # torch 2.6 tells by the class alone
    return implied | describe(kind([torch.zeros(1, 1)]).defaults)
