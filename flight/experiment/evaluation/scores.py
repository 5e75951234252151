"""Carrying out a planned evaluation, on the global encoder or client by client."""

from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from flight.core.hardware import Hardware
from flight.data import ImageData
from flight.data.checks import listed
from flight.data.partitions.unseen import of_sites, sites_in, without_unseen
from flight.evaluation.confusion import summed
from flight.evaluation.encoders import SavedEncoder
from flight.evaluation.knn import outvoted
from flight.evaluation.protocols import score
from flight.experiment.evaluation.data import Task, holdout_tasks, load, read_partition, shared_task
from flight.experiment.evaluation.plan import EvaluationPlan
from flight.experiment.evaluation.seen import Seen
from flight.experiment.evaluation.settings import Request
from flight.experiment.evaluation.stored import saved_encoder
from flight.metrics import PERCENTAGES
from flight.runfolder.layout import encoder_files
from flight.runfolder.record import TRAINED_ON, Record

_WARNING = "Warning: "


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
        return saved_encoder(
            run, path, plan.round, plan.options.get("layer") == "projector", request.backbone
        )

    first = encoder_of(next(iter(files)))
    data = load(run, plan, first.backbone.architecture)
    if not plan.transfer and (withheld := partition.get("unseen")):
        # Other data settings give other indices, and then only sites can be found again.
        recorded = withheld if plan.changed.keys() <= {"test_limit"} else {}
        data = without_unseen(data, recorded | of_sites(data, sites_in(withheld)))
    seen = Seen(run, plan, partition)
    if plan.transfer:
        data = seen.avoided(data, first.backbone.architecture)
    details: dict[str, Any] = {"source": data.fingerprint, "device": device.type, "threads": hardware.threads}
    tasks: dict[Any, Task]
    if plan.split == "holdout":
        tasks = holdout_tasks(data, plan, partition)
    else:
        task, details["set_aside"] = shared_task(data, plan, partition)
        tasks = dict.fromkeys(files, task)
    distinct = list(dict.fromkeys(tasks.values()))
    details["labelled"], details["tested"] = (sum(len(task[side]) for task in distinct) for side in (0, 1))
    if plan.protocol == "knn":
        details["k"] = min(plan.options["k"], *(len(labelled) for labelled, _ in distinct))
    count = sum(int(seen.among(tested).sum()) for _, tested in distinct)
    known_whole = seen.complete or not (plan.transfer or run.config.get("init"))
    details[TRAINED_ON] = count if count or known_whole else None
    details["warnings"] = [*first.doubts, *_warnings(plan, data, distinct, details)]
    if plan.transfer:
        details["report"] = [line for line in data.report if not line.lstrip().startswith(_WARNING)]

    scores, counts = {}, []
    known: dict[tuple[str, Task], Any] = {}  # clients with private heads share one backbone
    with hardware.applied(device):
        for client, task in tasks.items():
            encoder = encoder_of(client)
            if (key := (encoder.fingerprint(), task)) not in known:
                known[key] = score(encoder, *task, plan.protocol, plan.options, plan.seed, device)
            scores[client], own = known[key]
            counts += [own] if own else []
    if counts:
        details["confusion"] = summed(counts, data.classes or None)
        if absent := details["confusion"]["absent"]:
            details["warnings"].append(
                f"classes with no test image are left out of balanced_accuracy, macro_f1 and auroc: {listed(absent)}"
            )
    return {
        "protocol": plan.protocol,
        "round": plan.round,
        "settings": plan.settings,
        "metrics": _metrics(f"eval/{plan.name}", scores),
        "details": details,
    }


def _warnings(plan: EvaluationPlan, data: ImageData, tasks: list[Task], details: dict[str, Any]) -> list[str]:
    lines = (line.lstrip() for line in data.report)
    found = [line.removeprefix(_WARNING) for line in lines if line.startswith(_WARNING)]
    reported = len(data.record.get("duplicates", ())) if not plan.transfer and plan.split == "test" else 0
    if details[TRAINED_ON] is None:
        found.append(
            "flight cannot tell whether the run trained on these test images: its training images are not on "
            "record in a form that can be compared. Make sure that it did not."
        )
    elif details[TRAINED_ON] > reported:
        found.append(
            f"the run trained on {details[TRAINED_ON]} of the {details['tested']} test images, which flatters the "
            "score. Test on images that it has not seen."
        )
    if plan.protocol == "knn":
        doubts = (outvoted(tested.labels, bank.labels, plan.options["k"], "k") for bank, tested in tasks)
        found += list(filter(None, doubts))[:1]
    return found


def _metrics(prefix: str, scores: dict[int | None, dict[str, float]]) -> dict[str, float]:
    metrics = {}
    for name in PERCENTAGES:
        key, values = f"{prefix}/{name}", {client: own[name] for client, own in scores.items() if name in own}
        if None in values:
            metrics[key] = values[None]
        elif column := list(values.values()):
            metrics |= {key: fmean(column), f"{key}_std": pstdev(column), f"{key}_worst": min(column)}
            metrics |= {f"client/{client}/{key}": value for client, value in values.items()}
    return metrics
