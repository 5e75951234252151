"""From a run folder to its scores, kept in evaluations.json and in the run's W&B summary."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flight.config.catalogue import Catalogue
from flight.errors import SetupError
from flight.errors.types import typed
from flight.experiment.evaluation.plan import EvaluationPlan, plan_evaluation
from flight.experiment.evaluation.settings import Request, parse
from flight.files import write_json
from flight.metrics import PERCENTAGES
from flight.runfolder import layout
from flight.runfolder.reading import find_runs, read_evaluations, read_run
from flight.runfolder.record import Record, is_unchecked
from flight.runfolder.settings import differences, flatten

__all__ = ["Outcome", "evaluate_run"]


@dataclass(frozen=True)
class Outcome:
    """An evaluation's entry in evaluations.json. `skipped` says that it was there already."""

    name: str
    entry: dict[str, Any]
    skipped: bool

    @property
    def top1(self) -> float:
        return self.entry["metrics"][f"eval/{self.name}/top1"]

    def __str__(self) -> str:
        details = self.entry.get("details", {})
        facts = [f"{details['labelled']} labels"] if "labelled" in details else []
        metrics = self.entry["metrics"]
        if clients := sum(key.startswith("client/") and key.endswith("/top1") for key in metrics):
            facts.append(f"mean of {clients} clients")
        settings = self.entry["settings"]
        if (
            settings.get("fraction", 1) < 1
            and "set_aside" in details
            and "name" not in settings.get("data", {})
        ):
            facts.append(
                "set aside before training" if details["set_aside"] else "not set aside before training"
            )
        if self.skipped:
            facts.append("already there")
        others = (
            f"  {name} {metrics[key]:.2f}"
            for name in PERCENTAGES[1:]
            if (key := f"eval/{self.name}/{name}") in metrics
        )
        return f"eval/{self.name}/top1 = {self.top1:.2f} ({', '.join(facts)}){''.join(others)}"


@typed
def evaluate_run(
    folder: str | os.PathLike[str],
    overrides: Sequence[str],
    *,
    config_dirs: Sequence[str | os.PathLike[str]] = (),
    backbone: Callable[..., Any] | None = None,
) -> Outcome:
    """Score a run's encoder by kNN, a linear probe or fine-tuning, as `flight evaluate` does.

    The scores are added to evaluations.json in the run folder. One that is already there is not computed again.

    Args:
        folder: The run folder.
        overrides: The settings as the command takes them, such as `["protocol=linear", "fraction=0.1"]`.
        config_dirs: The folders that the run was given as `--config-dir`, if it was built from classes of your own.
        backbone: A module that is built like the run's backbone, to take its weights. It is needed only if the run
            was made in Python from a backbone class of your own.

    Returns:
        The outcome, which prints as one line. Its `top1` is the accuracy in percent, `name` and `entry` are its key
        and its record in evaluations.json, and `skipped` says whether it was there already.
    """
    Catalogue(config_dirs).make_importable()
    outcome = _evaluated(Path(folder).expanduser(), replace(parse(overrides), backbone=backbone))
    for text in outcome.entry.get("details", {}).get("warnings", ()):
        warnings.warn(f"{folder}, eval/{outcome.name}: {text}", stacklevel=2)
    return outcome


def _evaluated(folder: Path, request: Request) -> Outcome:
    if find_runs(folder)[0][0] != folder:
        raise SetupError(f"{folder} holds runs but is not one. Name a run's own folder.")
    run = read_run(folder)
    plan = plan_evaluation(run, request)
    if not request.overwrite and (entry := _stored(folder, plan)):
        return Outcome(plan.name, entry, skipped=True)
    with _lock(folder):  # a folder that cannot be written should fail before the work, not after it
        pass

    from flight.experiment.evaluation.scores import compute_entry  # a result that is there needs no torch

    entry = compute_entry(run, plan, request)
    with _lock(folder):
        if read_run(folder).rows.get(0) != run.rows.get(0):  # whose timing no other run has
            raise SetupError(
                f"The run in {folder} was replaced while it was being scored. Evaluate it again."
            )
        if not request.overwrite and (first := _stored(folder, plan)):  # another process was faster
            return Outcome(plan.name, first, skipped=True)
        entries = read_evaluations(folder) | {plan.name: entry}
        write_json(folder / layout.EVALUATIONS, entries)
        if run.finished:  # reopening any other W&B run would mark it as finished
            _mirror(run, entries)
    return Outcome(plan.name, entry, skipped=False)


def _stored(folder: Path, plan: EvaluationPlan) -> dict[str, Any] | None:
    """The entry that answers the plan. One that is unchecked, or of fewer rounds, may be replaced."""
    entry = read_evaluations(folder).get(plan.name)
    if entry is None:
        return None
    old = flatten({"protocol": entry.get("protocol"), **entry["settings"]})
    new = flatten({"protocol": plan.protocol, **plan.settings})
    if not plan.final:
        old["round"], new["round"] = entry.get("round"), plan.round
    if changes := differences(old, new):
        raise SetupError(
            f"{folder} has an evaluation called {plan.name} with other settings ({'; '.join(changes)}). "
            "Add name=NEW to keep both, or overwrite=true."
        )
    return entry if entry.get("round") == plan.round and not is_unchecked(entry) else None


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    from flight.core.locks import in_turn

    waiting = f"Waiting for another evaluation that is writing to {folder}."
    with ExitStack() as stack:
        try:
            stack.enter_context(in_turn(folder / layout.EVALUATIONS_LOCK, waiting))
        except OSError as error:
            raise SetupError(f"Cannot write to {folder}: {error.strerror}. Evaluate a copy of it.") from error
        yield


def _mirror(run: Record, entries: dict[str, Any]) -> None:
    from flight.tracking.wandb import add_to_run, evaluation_summary

    # Everything is sent each time, so that the newest part of an offline run is enough to read it back.
    ending = {
        "status": run.status,
        "source": run.source,
        "round": run.round,
        "stop_reason": run.detail or None,
    }
    add_to_run(Path(run.location), ending | evaluation_summary(entries))
