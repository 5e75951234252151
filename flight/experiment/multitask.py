"""Clients that differ in data, task and head."""

from collections.abc import Mapping

from flight.config.targets import is_text_model, signature_of
from flight.errors import SetupError
from flight.experiment import parts
from flight.experiment.clients import Clients
from flight.experiment.multitask_images import build_image_clients
from flight.experiment.parts import Settings


def has_tasks(settings: Settings) -> bool:
    """Whether the model is built for each client apart: a MultiTask, or another that asks for its task's name."""
    if is_text_model(settings["model"]) or parts.builds(settings, "model", "flight.models.MultiTask"):
        return True
    asked = signature_of(parts.target(settings, "model")).parameters
    return "task_name" in asked and "task_name" not in settings["model"]


def build_clients(settings: Settings) -> Clients:
    model, data, text = settings["model"]["name"], settings["data"]["name"], is_text_model(settings["model"])
    if text != (data == "text"):
        raise SetupError(f"model={model} cannot read data={data}: model=text and data=text go together.")
    if settings["knn"]["enabled"]:
        raise SetupError(f"model={model} is scored on each client's own task, not by kNN. Unset knn.enabled.")
    pooled = parts.builds(settings, "aggregator", "flight.config.multitask.Pooled")
    if text:
        from flight.experiment.multitask_text import build_text_clients  # needs the optional extra

        return build_text_clients(settings, pooled)
    return build_image_clients(settings, pooled)


def by_client(section: Settings, clients: Clients) -> Settings:
    """ATC's settings, with a `top_k` that was given by task spelt out for each client."""
    if not isinstance(by_task := section.get("top_k"), Mapping):
        return section
    tasks = clients.record.get("tasks", [])
    if by_task.keys() != set(tasks):
        raise SetupError(
            f"aggregator.top_k names the tasks {sorted(by_task)}, but the clients' are {sorted(set(tasks))}. "
            "Give a number for each of those, or one number for all."
        )
    return {**section, "top_k": [by_task[task] for task in tasks]}
