"""Carrying out a planned evaluation, on the global encoder or client by client."""

from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from flight.core.hardware import Hardware
from flight.evaluation.encoders import SavedEncoder
from flight.evaluation.protocols import score
from flight.experiment.evaluation.data import Task, holdout_tasks, load, read_partition, shared_task
from flight.experiment.evaluation.plan import EvaluationPlan
from flight.experiment.evaluation.settings import Request
from flight.runfolder.layout import encoder_files
from flight.runfolder.record import Record


def compute_entry(run: Record, plan: EvaluationPlan, request: Request) -> dict[str, Any]:
    """The evaluation's entry in evaluations.json."""
    # A run that was trained on a GPU may well be scored on a machine without one.
    accelerator = request.accelerator or ("cpu" if run.config.get("accelerator") == "cpu" else "auto")
    hardware = Hardware(accelerator, request.threads or run.config.get("threads") or 1, deterministic=True)
    device = hardware.device(0)
    folder = Path(run.location)
    partition = read_partition(folder)
    files = encoder_files(folder, None if plan.final else plan.round, len(partition.get("sizes", ())))

    def encoder_of(client: int | None) -> SavedEncoder:
        path = files[None if None in files else client]
        return SavedEncoder(path, plan.round, projector=plan.options.get("layer") == "projector")

    data = load(run, plan, encoder_of(next(iter(files))).backbone.architecture)
    details: dict[str, Any] = {"source": data.fingerprint, "device": device.type, "threads": hardware.threads}
    tasks: dict[Any, Task]
    if plan.split == "holdout":
        tasks = holdout_tasks(data, plan, partition)
    else:
        task, details["set_aside"] = shared_task(data, plan, partition)
        tasks = dict.fromkeys(files, task)
    distinct = set(tasks.values())
    details["labelled"], details["tested"] = (sum(len(task[side]) for task in distinct) for side in (0, 1))
    if plan.protocol == "knn":
        details["k"] = min(plan.options["k"], *(len(labelled) for labelled, _ in distinct))

    scores: dict[int | None, float] = {}
    known: dict[tuple[str, Task], float] = {}  # clients with private heads share one backbone
    with hardware.applied(device):
        for client, task in tasks.items():
            encoder = encoder_of(client)
            if (key := (encoder.fingerprint(), task)) not in known:
                known[key] = score(encoder, *task, plan.protocol, plan.options, plan.seed, device)
            scores[client] = known[key]
    return {
        "protocol": plan.protocol,
        "round": plan.round,
        "settings": plan.settings,
        "metrics": _metrics(f"eval/{plan.name}/top1", scores),
        "details": details,
    }


def _metrics(key: str, scores: dict[int | None, float]) -> dict[str, float]:
    if None in scores:
        return {key: scores[None]}
    values = list(scores.values())
    overall = {key: fmean(values), f"{key}_std": pstdev(values), f"{key}_worst": min(values)}
    return overall | {f"client/{client}/{key}": value for client, value in scores.items()}
