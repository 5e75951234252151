"""A stored run's backbone, whole model or classifier as a module."""

from collections.abc import Sequence
from typing import Any

from lightning import LightningModule
from torch import nn

from flight import models
from flight.config import targets
from flight.config.lists import parts_of
from flight.config.targets import signature_of
from flight.core import seeding
from flight.core.contracts import traits
from flight.core.lineage import remember
from flight.core.rule import overrides
from flight.errors import SetupError
from flight.errors.types import typed
from flight.evaluation.encoders import stored_target
from flight.experiment import parts
from flight.experiment.evaluation.stored import Place, StoredRun
from flight.models.base import SelfSupervised
from flight.models.pretrained import frozen, state_hash
from flight.runfolder.folder import read_summary
from flight.runfolder.weights import load_weights, read_saved

__all__ = ["load_backbone", "load_model"]


@typed
def load_backbone(
    run: Place,
    *,
    client: int | str | None = None,
    round: int | None = None,
    freeze: bool = False,
    config_dirs: Sequence[Place] = (),
    backbone: nn.Module | None = None,
) -> nn.Module:
    """Load a run's backbone, which maps images with values from 0 to 1 to features.

    It comes with its normalisation, on the CPU and in evaluation mode. A Federation whose model holds it trains it
    further, and warns if it is scored on images that the first run trained on.

    Args:
        run: The run folder.
        client: A client's id or its site's name, for a run in which clients have models of their own.
        round: The round whose saved encoder to load. By default it is the final one.
        freeze: Whether to keep its weights and BatchNorm's statistics fixed in later training, as for a linear probe.
        config_dirs: The folders that the run was given as `--config-dir`, if it was built from classes of your own.
        backbone: A module that is built like the run's backbone, to take its weights. It is needed only if the run
            was made in Python from a backbone class of your own.
    """
    stored = StoredRun(run, round, config_dirs, backbone)
    loaded = stored.common_backbone() if client is None else stored.backbone(stored.client(client))
    return frozen(loaded) if freeze else loaded


@typed
def load_model(
    run: Place,
    *,
    client: int | str | None = None,
    config_dirs: Sequence[Place] = (),
    backbone: nn.Module | None = None,
) -> LightningModule:
    """Load the whole module of a finished run, on the CPU and in evaluation mode.

    It takes images with values from 0 to 1. A classifier returns logits, and its attribute `class_names` lists their
    classes in order.

    Args:
        run: The run folder.
        client: A client's id or its site's name, for a run in which clients have models of their own.
        config_dirs: The folders that the run was given as `--config-dir`, if it was built from classes of your own.
        backbone: A module that is built like the run's backbone, to take its weights. It is needed only if the run
            was made in Python from a backbone class of your own.
    """
    stored = StoredRun(run, None, config_dirs, backbone)
    return whole_model(stored, stored.client(client))


def whole_model(stored: StoredRun, client: int | None) -> Any:
    path, kind = stored.files[client], model_class(stored)
    if kind is None:
        raise SetupError(
            f"{stored.folder} trained a {stored.section('model').get('name')}, which its settings do not say how to "
            f"build. Build it as the run did, and call flight.tracking.load_weights(module, {str(path)!r})."
        )
    encoder = stored.encoder(client)
    backbone, names = encoder.backbone, _class_names(stored, client)
    for name in encoder.trained:
        backbone.get_parameter(name).requires_grad_(True)
    with seeding.seeded(0):
        if stored.record.from_python:
            model = _from_tensors(kind, backbone, stored.section("model"), read_saved(path).state)
        else:
            model = _from_settings(stored, backbone, names, client or 0)
    load_weights(model, path)
    if traits(model).uses_labels:
        model.class_names = names or list(range(traits(model).classes or 0))
    vars(backbone)["weights_hash"] = state_hash(model.state_dict())
    remember(backbone, stored.lineage(backbone.architecture))
    model.eval()
    return model


def classifier(stored: StoredRun, client: int | None) -> tuple[nn.Module, list[Any]] | None:
    """What maps images to logits, and the classes' names; or None if the run trained an encoder.

    One of flight's is a Sequential of the backbone and the head, for which none of the run's other parts is needed.
    """
    kind = model_class(stored)
    if kind in (models.Supervised, models.MultiTask):
        weights = read_saved(stored.files[client]).below("head.")
        with seeding.seeded(0):
            head = nn.Linear(*reversed(weights.state["weight"].shape))
        weights.load_into(head)
        network = nn.Sequential(stored.encoder(client).backbone, head)
        return network.eval(), _class_names(stored, client) or list(range(head.out_features))
    if kind is not None and not traits(kind).uses_labels:
        return None
    model = whole_model(stored, client)
    classifies = traits(model).uses_labels and overrides(model, LightningModule, "forward")
    return (model, model.class_names) if classifies else None


def model_class(stored: StoredRun) -> Any:
    """None for a text model, and for a user's module in a run that was made in Python."""
    section = stored.section("model")
    if not stored.record.from_python:
        return stored_target(section["_target_"]) if "_target_" in section else None
    kind = vars(models).get(str(section.get("name")))
    return kind if isinstance(kind, type) and issubclass(kind, LightningModule) else None


def _class_names(stored: StoredRun, client: int | None) -> list[Any]:
    """A run that was made in Python has them only if it was given `class_names`."""
    if heads := stored.partition.get("head_classes"):
        return heads[client or 0]
    return stored.partition.get("classes") or read_summary(stored.folder).get("class_names", [])


def _from_settings(stored: StoredRun, backbone: nn.Module, names: list[Any], client: int) -> Any:
    settings = stored.record.config
    for section in (settings["augment"], settings["update"], *parts_of(settings, "rules").values()):
        if targets.is_own(section) or section is not settings["augment"]:
            stored_target(section["_target_"])
    model = parts.instantiate(
        settings,
        "model",
        backbone=lambda: backbone,
        classes=lambda: len(names),
        augment=lambda: parts.build_augment(settings),
        optimizer=lambda: parts.build_optimizer(settings),
        **({"task_name": lambda: tasks[client]} if (tasks := stored.partition.get("tasks")) else {}),
    )
    update = parts.instantiate(settings, "update")
    for rule in (
        *([] if getattr(update, "only_replaces", False) else [update]),
        *parts.instantiate_all(settings, "rules"),
    ):
        rule.prepare(model)
    return model


def _from_tensors(kind: Any, backbone: nn.Module, described: dict[str, Any], state: dict[str, Any]) -> Any:
    """One of flight's models, from its recorded attributes and its tensors' shapes. It has no augmentation."""
    words = ("task_name", "class_weights")
    given = {key: value for key, value in described.items() if isinstance(value, int | float) or key in words}
    heads = "encoder.projector." if issubclass(kind, SelfSupervised) else "projectors.simclr."
    given["projector"] = "linear" if f"{heads}weight" in state else "mlp"
    given["predictor"] = (
        "linear" if "predictor.weight" in state else "mlp" if "predictor.0.weight" in state else "none"
    )
    given["private_head"] = bool(described.get("private_modules"))
    dense = [name for name, value in state.items() if name.startswith(heads) and value.ndim == 2]
    lengths = {"hidden": f"{heads}0.weight", "out": max(dense, default=""), "queue": "queue.keys"}
    given |= {key: len(state[name]) for key, name in lengths.items() if name in state}
    named = signature_of(kind).parameters
    model = kind(backbone, **{key: value for key, value in given.items() if key in named})
    if described.get("target_is_shared"):
        model.target_is_shared = True
    return model
