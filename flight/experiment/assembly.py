"""The Federation that a run's settings describe."""

import json
from pathlib import Path
from typing import Any

from flight.config.compose import standardizes
from flight.config.naming import group_name
from flight.core import Aggregator, Callback, ClientRule, Round, Run
from flight.core.contracts import HasBackbone, offers
from flight.errors import SetupError
from flight.evaluation import EarlyStopping, KNNMonitor
from flight.evaluation.collapse import CollapseMonitor
from flight.evaluation.knn_monitor import KNNSettings
from flight.experiment import images, multitask, parts
from flight.experiment.clients import Clients
from flight.experiment.parts import Settings
from flight.federation import Federation
from flight.files import plain, write_atomic
from flight.rules import BYOLUpdate
from flight.runfolder import layout
from flight.runfolder.settings import Composed
from flight.tracking import SaveEncoder, WandbTracker

_PASSED_ON = (
    "clients_per_round",
    "evaluate_every",
    "non_finite",
    "seed",
    "workers",
    "threads",
    "accelerator",
    "precision",
    "deterministic",
    "cache_mb",
    "progress",
)


def build_clients(settings: Settings) -> Clients:
    if multitask.has_tasks(settings):
        return multitask.build_clients(settings)
    if settings["data"]["name"] in ("mixed", "text"):
        model = "text" if settings["data"]["name"] == "text" else "multitask"
        raise SetupError(f"data={settings['data']['name']} gives clients different tasks. Use model={model}.")
    return images.build_clients(settings)


def build_federation(settings: Settings, clients: Clients, folder: Path | None) -> Federation:
    return Federation(
        clients.model,
        clients.train,
        aggregator=build_aggregator(settings, clients),
        sampler=parts.instantiate(settings, "sampler"),
        rules=_rules(settings),
        callbacks=_callbacks(settings, clients),
        local=parts.build_local(settings),
        test_data=clients.site_test or clients.test,
        unseen_data=clients.unseen,
        client_names=clients.names,
        class_names=clients.class_names,
        client_test_data=clients.client_test,
        validation_data=clients.validation,
        output=folder,
        config=Composed(settings),
        send_frozen=settings.get("send_frozen") is not False,
        **{key: settings[key] for key in _PASSED_ON},
    )


def build_aggregator(settings: Settings, clients: Clients) -> Aggregator:
    section = settings["aggregator"]
    if parts.builds(settings, "aggregator", "flight.aggregators.ATC"):
        section = multitask.by_client(section, clients)
    return parts.instantiate({"aggregator": section}, "aggregator")


def _rules(settings: Settings) -> list[ClientRule]:
    update = parts.instantiate(settings, "update")
    idle = type(update) is BYOLUpdate and update.only_replaces
    return [
        *([] if idle else [update]),
        *_chosen(settings, "personal"),
        *parts.instantiate_all(settings, "rules"),
    ]


def _chosen(settings: Settings, *groups: str) -> list[Any]:
    """The parts of those groups that are not `none`."""
    return [
        parts.instantiate(settings, group) for group in groups if settings.get(group, {}).keys() - {"name"}
    ]


def _callbacks(settings: Settings, clients: Clients) -> list[Callback]:
    callbacks: list[Callback] = [_DataRecord(clients)]
    callbacks += _chosen(settings, "conditions", "byzantine", "compression", "privacy")
    options = {key: value for key, value in settings["knn"].items() if key != "enabled"}
    if clients.knn is None:
        callbacks.append(KNNSettings(**options))
    else:
        callbacks += [KNNMonitor(*clients.knn, **options), CollapseMonitor(clients.knn[1:])]
    callbacks += parts.instantiate_all(
        settings, "callbacks"
    )  # here, so that early stopping sees what they log
    if standardizes(settings["backbone"]) and any(each.round_stage == "privacy" for each in callbacks):
        raise SetupError(
            "backbone.standardize=true would put the mean and the deviation of all clients' images in the model, "
            "without noise, which voids the privacy guarantee. Set backbone.standardize=false."
        )
    stopping = settings["early_stopping"]
    if stopping["patience"] is not None:
        callbacks.append(EarlyStopping(**{key: value for key, value in stopping.items() if key != "every"}))
    has_backbone = offers(clients.model, HasBackbone)
    if settings["save"]["every"] is not None and (has_backbone or settings["save"]["predictor"]):
        callbacks.append(SaveEncoder(**settings["save"]))
    tracker = WandbTracker(**settings["wandb"])
    tracker._default_group = group_name(settings)
    return [*callbacks, tracker]


class _DataRecord(Callback):
    """Puts the data's fingerprint, the partition and its picture in the run folder."""

    def __init__(self, clients: Clients) -> None:
        self._clients = clients

    def setup(self, run: Run) -> None:
        run.summary["source"] = self._clients.source

    def on_evaluate(self, round: Round) -> None:
        if round.number or round.run.folder is None:
            return
        write_atomic(round.run.folder / layout.PARTITION, json.dumps(plain(self._clients.record)) + "\n")
        if self._clients.partition is not None:
            from flight.data.pictures import partition_figure

            round.log_picture("partition", partition_figure(self._clients.partition))
