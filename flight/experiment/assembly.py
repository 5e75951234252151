"""The Federation that a run's settings describe."""

import json
from pathlib import Path

from flight.config.naming import group_name
from flight.core import Callback, ClientRule, Round, Run
from flight.core.contracts import HasBackbone, offers
from flight.errors import SetupError
from flight.evaluation import EarlyStopping, KNNMonitor
from flight.evaluation.collapse import CollapseMonitor
from flight.experiment import images, parts
from flight.experiment.clients import Clients
from flight.experiment.parts import Settings
from flight.federation import Federation
from flight.files import plain, write_atomic
from flight.rules import BYOLUpdate
from flight.tracking import SaveEncoder, WandbTracker

PER_CLIENT_MODELS = ("multitask", "text")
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
    if settings["model"]["name"] in PER_CLIENT_MODELS:
        from flight.experiment import multitask

        return multitask.build_clients(settings)
    if settings["data"]["name"] in ("mixed", "text"):
        model = "text" if settings["data"]["name"] == "text" else "multitask"
        raise SetupError(f"data={settings['data']['name']} gives clients different tasks. Use model={model}.")
    return images.build_clients(settings)


def build_federation(settings: Settings, clients: Clients, folder: Path | None) -> Federation:
    local = parts.build_local(settings)
    if settings["aggregator"]["name"] == "atc":
        from flight.experiment.multitask import build_atc

        aggregator = build_atc(settings, clients, local)
    else:
        aggregator = parts.instantiate(settings, "aggregator")
    federation = Federation(
        clients.model,
        clients.train,
        aggregator=aggregator,
        sampler=parts.instantiate(settings, "sampler"),
        rules=_rules(settings),
        callbacks=_callbacks(settings, clients),
        local=local,
        test_data=clients.test,
        client_test_data=clients.client_test,
        validation_data=clients.validation,
        output=folder,
        **{key: settings[key] for key in _PASSED_ON},
    )
    federation._given.settings = settings
    return federation


def _rules(settings: Settings) -> list[ClientRule]:
    rule = parts.instantiate(settings, "update")
    return [] if isinstance(rule, BYOLUpdate) and rule.only_replaces else [rule]


def _callbacks(settings: Settings, clients: Clients) -> list[Callback]:
    callbacks: list[Callback] = [_DataRecord(clients)]
    if settings["byzantine"]["name"] != "none":
        callbacks.append(parts.instantiate(settings, "byzantine"))
    if clients.knn is not None:
        options = {key: value for key, value in settings["knn"].items() if key != "enabled"}
        callbacks += [KNNMonitor(*clients.knn, **options), CollapseMonitor(clients.knn[1:])]
    stopping = settings["early_stopping"]
    if stopping["patience"] is not None:
        callbacks.append(EarlyStopping(**{key: value for key, value in stopping.items() if key != "every"}))
    has_backbone = offers(clients.model, HasBackbone) and settings["model"]["name"] not in PER_CLIENT_MODELS
    if settings["save"]["every"] is not None and (has_backbone or settings["save"]["predictor"]):
        callbacks.append(SaveEncoder(**settings["save"]))
    tracking = {**settings["wandb"], "group": settings["wandb"]["group"] or group_name(settings)}
    return [*callbacks, WandbTracker(**tracking)]


class _DataRecord(Callback):
    """Puts the data's fingerprint, the partition and its picture in the run folder."""

    def __init__(self, clients: Clients) -> None:
        self._clients = clients

    def setup(self, run: Run) -> None:
        run.summary["source"] = self._clients.source

    def on_evaluate(self, round: Round) -> None:
        if round.number or round.run.folder is None:
            return
        write_atomic(round.run.folder / "partition.json", json.dumps(plain(self._clients.record)) + "\n")
        if self._clients.partition is not None:
            from flight.data.pictures import partition_figure

            round.log_picture("partition", partition_figure(self._clients.partition))
