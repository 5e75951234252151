"""From a request and a run to one named evaluation, with every setting that affects its score."""

from dataclasses import dataclass
from typing import Any

from flight.errors import SetupError
from flight.experiment.evaluation.settings import PROTOCOLS, Request
from flight.runfolder.record import Record, canonical
from flight.runfolder.settings import essential

DEFAULT_FRACTION = 0.01


@dataclass(frozen=True)
class EvaluationPlan:
    name: str
    protocol: str
    round: int
    final: bool  # the run's last weights rather than a saved encoder
    options: dict[str, Any]
    fraction: float
    split: str
    seed: int
    data: dict[str, Any]  # all the data's settings
    changed: dict[str, Any]  # those in which it differs from the data that the run trained on
    transfer: bool

    @property
    def settings(self) -> dict[str, Any]:
        """What is stored with the score. Two scores are pooled only if these agree, apart from the seed."""
        common = {"fraction": self.fraction, "split": self.split, "seed": self.seed}
        return canonical(self.options | common | ({"data": self.changed} if self.changed else {}))


def plan_evaluation(run: Record, request: Request) -> EvaluationPlan:
    round = choose_round(run, request.round)
    final = run.finished and round == run.round
    own = _group(run, "data")
    transfer = "name" in request.data
    if not transfer and own.get("name") in (None, "mixed", "text"):
        raise SetupError(
            f"{run.location} does not name one source of images. If it trained an image backbone, "
            "name the images to score it on, as in data=cifar10."
        )
    data = request.data if transfer else own | request.data
    changed = {
        key.removeprefix("data."): "null" if value is None else value
        for key, value in ((f"data.{key}", value) for key, value in request.data.items())
        if essential({key: True})
        # The run's own images may have moved, and their fingerprint shows that they are the same.
        and (
            value is not None
            if transfer
            else not key.endswith(("root", ".images")) and value != own.get(key[5:])
        )
    }
    if request.split == "holdout" and changed:
        raise SetupError("split=holdout uses the clients' own images. Leave out the data settings.")

    options = dict(PROTOCOLS[request.protocol])
    if request.protocol == "knn":
        options |= {key: value for key, value in _group(run, "knn").items() if key in options}
    fraction = request.fraction or 1
    if request.fraction is None and request.protocol == "finetune":
        fraction = (not transfer and _group(run, "partition").get("set_aside")) or DEFAULT_FRACTION
    parts = [
        request.protocol,
        f"{100 * fraction:g}pct" if fraction < 1 else "",
        data["name"] if transfer else "",
        "holdout" if request.split == "holdout" else "",
        "" if final else f"round{round}",
    ]
    return EvaluationPlan(
        name=request.name or "_".join(str(part) for part in parts if part),
        protocol=request.protocol,
        round=round,
        final=final,
        options=options | request.options,
        fraction=fraction,
        split=request.split,
        seed=run.seed,
        data=data,
        changed=changed,
        transfer=transfer,
    )


def choose_round(run: Record, round: int | None) -> int:
    """The round asked for, else the last of a finished run."""
    if round is not None:
        return round
    if not run.finished or run.round is None:
        raise SetupError(
            f"{run.location} has no final encoder: its status is {run.status}. "
            "Repeat its `flight train` command to finish it, or name the round of a saved encoder."
        )
    return run.round


def _group(run: Record, name: str) -> dict[str, Any]:
    group = run.config.get(name)
    return group if isinstance(group, dict) else {}
