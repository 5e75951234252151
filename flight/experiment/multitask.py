"""Clients that differ in data, task and head, and the aggregators that are made for them."""

from collections.abc import Mapping

from flight.aggregators.atc import ATC
from flight.core import LocalTraining
from flight.errors import SetupError
from flight.experiment import parts
from flight.experiment.clients import Clients
from flight.experiment.multitask_images import build_image_clients
from flight.experiment.parts import Settings


def build_clients(settings: Settings) -> Clients:
    model, data = settings["model"]["name"], settings["data"]["name"]
    if (model == "text") != (data == "text"):
        raise SetupError(f"model={model} cannot read data={data}: model=text and data=text go together.")
    if settings["knn"]["enabled"]:
        raise SetupError(f"model={model} is scored on each client's own task, not by kNN. Unset knn.enabled.")
    pooled = settings["aggregator"]["name"] == "pooled"
    if model == "text":
        from flight.experiment.multitask_text import build_text_clients  # needs the optional extra

        return build_text_clients(settings, pooled)
    return build_image_clients(settings, pooled)


def build_atc(settings: Settings, clients: Clients, local: LocalTraining) -> ATC:
    options = parts.arguments(settings["aggregator"])
    if isinstance(by_task := options["top_k"], Mapping):
        tasks = clients.record.get("tasks", [])
        if by_task.keys() != set(tasks):
            raise SetupError(
                f"aggregator.top_k names the tasks {sorted(by_task)}, but the clients' are {sorted(set(tasks))}. "
                "Give a number for each of those, or one number for all."
            )
        options["top_k"] = [by_task[task] for task in tasks]
    return ATC(**options)
