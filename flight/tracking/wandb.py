"""Mirrors a run's rows to Weights & Biases. Nothing that goes wrong there stops the training."""

import json
import secrets
import shutil
import signal
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from flight.core import Callback, Run
from flight.errors import Interrupted, SetupError, check_choice
from flight.files import write_json
from flight.runfolder import layout
from flight.runfolder.folder import read_summary
from flight.runfolder.history import BEGAN_UNDER
from flight.runfolder.reading import read_evaluations, read_run
from flight.runfolder.record import CLIENT_NAMES, DIRECTIONS, TRAINED_ON
from flight.runfolder.settings import digest
from flight.tracking import offline
from flight.tracking.confusion import confusion_summary
from flight.tracking.wandb_account import MODES, choose_mode, own_settings
from flight.tracking.wandb_parts import Link, Part, sync_command

MOST_CLIENTS = 100  # with more, per-client keys stay in metrics.jsonl, as they would swamp a W&B project


class WandbTracker(Callback):
    """Logs a run to Weights & Biases, with `round` as the x axis.

    A run folder has one W&B run, which gets each round once however often training is restarted. An argument that
    you give wins over W&B's own settings. One that you leave out is taken from them, if they have it.

    Args:
        project: The W&B project. By default it is W&B's own setting, such as WANDB_PROJECT, or else "flight".
        mode: "online" uploads as the run goes, "offline" writes files for `wandb sync`, and "disabled" logs nothing.
            "auto" obeys `wandb offline`, `wandb disabled` and WANDB_MODE, and is otherwise online if you are logged
            in and the server answers.
        entity: The team or user that owns the project. By default W&B chooses it.
        group: The label under which W&B averages runs. By default it is WANDB_RUN_GROUP, or else a hash of the
            settings without the seed, so that an experiment's seeds share it.
        name: The run's name in W&B. By default it is WANDB_NAME, or else the name of the run folder.
        tags: Labels to filter runs by, of 1 to 64 characters each. By default they are WANDB_TAGS.
        artifact: Whether to log the final weights as a W&B artifact. This needs a run folder.
    """

    row_may_wait = True
    _default_group: str | None = None  # the command line has a more telling one than the hash

    def __init__(
        self,
        project: str | None = None,
        *,
        mode: str = "auto",
        entity: str | None = None,
        group: str | None = None,
        name: str | None = None,
        tags: Sequence[str] | None = None,
        artifact: bool = False,
    ) -> None:
        check_choice("wandb.mode", mode, MODES)
        if project is not None and (not 0 < len(project) <= 128 or set(project) & set("/\\#?%:")):
            raise SetupError(f"wandb.project={project!r}: use 1 to 128 characters, and none of / \\ # ? % :")
        self.project, self.mode, self.entity, self.group, self.name = project, mode, entity, group, name
        self.tags, self.artifact = None if tags is None else list(tags), artifact
        if not all(0 < len(tag) <= 64 for tag in self.tags or ()):
            raise SetupError(f"wandb.tags={self.tags!r}: give each tag 1 to 64 characters.")
        self._part: Part | None = None

    def setup(self, run: Run) -> None:
        self._mode = choose_mode(self.mode)

    def on_fit_start(self, run: Run) -> None:
        if self._mode == "disabled":
            self._note_choice(run)
            return
        with self._guarded():
            is_linked = (known := Link.read(run.folder)) is not None and known.id == _trial()
            self._link = link = self._link_for(run, known)
            if run.lacks_last_scores:
                link.unscored = len(run.rows) - 1
            link.write(run.folder)  # first, so that a kill cannot leave a W&B run that is not linked
            was_online = run.folder is not None and offline.has_been_online(
                run.folder / layout.WANDB, link.id
            )
            self._part = part = Part(run.folder, link, run.config, self._mode)
            link.id, link.project, link.entity = (
                part.session.id,
                part.session.project,
                part.session.entity or None,
            )
            link.mode = "online" if part.online else "offline"
            if part.online:
                link.uploaded = _last_on_server(part.session.summary, link.uploaded, was_online)
                if _trial() and not is_linked and link.uploaded >= 0:
                    _warn_of_shared_trial(link)
            link.write(run.folder)
            run.summary["wandb"] = {key: getattr(link, key) for key in ("id", "project", "entity", "mode")}
            part.session.summary.update({"status": "running", "source": run.summary.get("source")})
            self._sent = {*range(link.uploaded + 1), *offline.rounds(part.place, link.id)}
            if link.unscored is not None:
                self._sent.discard(link.unscored)
            # A last row without its scores is about to come again, with them.
            for row in run.rows[:-1] if run.lacks_last_scores else run.rows:
                self.on_row(row, run)  # if W&B lacks it, as after a kill

    def on_row(self, row: Mapping[str, Any], run: Run) -> None:
        if self._part is None or row["round"] in self._sent:
            return
        import wandb

        with self._guarded():
            values = _shown(row, run)
            for path in layout.pictures(run.folder, row["round"]) if run.folder else ():
                values[path.parent.relative_to(run.folder or "").as_posix()] = wandb.Image(str(path))
            self._part.session.log(values)
            self._sent.add(row["round"])

    def on_fit_end(self, run: Run) -> None:
        if (part := self._part) is None:
            return
        with self._guarded():
            link, ending, exit_code = self._link, _ending(run), 0 if run.status == "finished" else 1
            part.session.summary.update(ending | _results(run))
            if self.artifact and run.status == "finished" and run.folder is not None:
                _log_weights(part, run.folder / (layout.CLIENT_MODELS if run.plan.personal else layout.MODEL))
            if _is_preempted():
                part.session.mark_preempting()
            self._part = None
            if not part.finish(exit_code):
                return
            last = max(self._sent, default=-1)
            if part.online:
                link.uploaded = last
                if offline.awaits_sync(part.place, link.id):
                    latest = {key: value for row in run.rows for key, value in _shown(row, run).items()}
                    results = _results(run)  # afresh, as W&B ties each picture to one part
                    _close_offline_parts(run.folder, link, run.config, latest | ending | results, exit_code)
            if link.unscored in self._sent:
                link.unscored = None
            link.ended = last if run.status == "finished" else None
            link.write(run.folder)

    def catch_up(self, run: Run) -> None:
        """Send a run that was finished already, if W&B lacks some of it or a sweep's new trial repeats it.

        `fit` calls this instead of the hooks when nothing is left to train.

        Args:
            run: The run, as restored from its folder.
        """
        self._note_choice(run)
        if self._mode == "disabled" or (folder := run.folder) is None:
            return
        with self._guarded():
            link, summary = Link.read(folder), read_summary(folder)
            # Without a link, a run that had one has lost its `wandb` folder, and would be sent a second time.
            is_whole = link.ended == len(run.rows) - 1 if link else "wandb" in summary
            if is_whole and _trial() in (None, link and link.id):
                return
            run = replace(run, summary=run.summary | summary)
            self.on_fit_start(run)
            self.on_fit_end(run)
            if run.summary.get("wandb") != summary.get("wandb"):
                write_json(folder / layout.SUMMARY, summary | {"wandb": run.summary["wandb"]})

    def _note_choice(self, run: Run) -> None:
        """Evaluations follow the latest command's mode, even if that command has nothing to log itself."""
        with self._guarded():
            if (link := Link.read(run.folder)) is not None and link.asked != self.mode:
                replace(link, asked=self.mode).write(run.folder)

    def _link_for(self, run: Run, link: Link | None) -> Link:
        """flight's settings come first, then W&B's own, then what the run had before, then the defaults."""
        from wandb.sdk.lib.config_util import dict_from_config_file

        own, trial = own_settings(), _trial()
        if trial is not None and (link is None or link.id != trial):
            swept = dict_from_config_file(own.sweep_param_path) if own.sweep_param_path else None
            link = Link(trial, own.project or self.project or "flight", own.entity, swept=swept or {})
        elif link is None:
            link = Link(
                secrets.token_hex(8), self.project or own.project or "flight", self.entity or own.entity
            )
        group = self._default_group or digest(run.config, without=("seed",))
        link.group = self.group or own.run_group or link.group or group
        link.name = self.name or own.run_name or link.name or (run.folder.name if run.folder else None)
        link.tags = list(own.run_tags or link.tags or ()) if self.tags is None else self.tags
        link.mode, link.asked, link.ended = self._mode, self.mode, None
        return link

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warnings.warn(
                f"W&B failed ({type(error).__name__}: {error}). Training goes on, and metrics.jsonl is complete. "
                "Repeat the command afterwards to send what W&B lacks.",
                stacklevel=3,
            )
            part, self._part = self._part, None
            if part is not None:
                with self._guarded():
                    part.finish(exit_code=1)


def _trial() -> str | None:
    """The id of the W&B run that a sweep's agent has started this process for."""
    own = own_settings()
    return own.run_id if own.sweep_id else None


def _warn_of_shared_trial(link: Link) -> None:
    warnings.warn(
        f"The sweep's trial {link.id} already has rounds 0 to {link.uploaded} of another run, so W&B does not get "
        "these rounds of this one. Train one run in each trial, and give any other wandb.mode=disabled.",
        stacklevel=2,
    )


def _last_on_server(summary: Any, confirmed: int, was_online: bool) -> int:
    """The last round that the server has. It knows best, as a killed process may not have uploaded all."""
    last = int(summary.get("round", -1))
    # W&B may upload a row's summary some seconds before the row itself, and only then updates `_step`.
    in_doubt = was_online and last > confirmed and summary.get("_step") != last
    return last - 1 if in_doubt else last


def _is_preempted() -> bool:
    """Whether the scheduler's warning is ending the run. SIGINT and SIGTERM are how W&B stops a trial for good."""
    error = sys.exc_info()[1]
    return isinstance(error, Interrupted) and error.signal == getattr(signal, "SIGUSR1", None)


def _shown(row: Mapping[str, Any], run: Run) -> dict[str, Any]:
    """A row without the keys of single clients or sites, if those are many."""
    sites = {key.split("/")[1] for key in row if key.startswith("site/")}
    unseen = {key.split("/")[2] for key in row if key.startswith("unseen/site/")}
    counts = {
        "client/": run.plan.clients,
        "site/": len(sites),
        "global/site/": len(sites),
        "unseen/site/": len(unseen),
    }
    hidden = tuple(prefix for prefix, count in counts.items() if count > MOST_CLIENTS)
    return {key: value for key, value in row.items() if not key.startswith(hidden)}


def _ending(run: Run) -> dict[str, Any]:
    copied = ("best", DIRECTIONS, TRAINED_ON, BEGAN_UNDER, CLIENT_NAMES)
    ending = {"status": run.status, "stop_reason": run.stop_reason, "rounds": run.plan.rounds}
    return ending | run.idleness() | {key: run.summary[key] for key in copied if key in run.summary}


def _results(run: Run) -> dict[str, Any]:
    if run.folder is None or run.status != "finished":
        return {}
    return confusion_summary(run.folder) | evaluation_summary(read_evaluations(run.folder))


def evaluation_summary(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The content of evaluations.json for W&B's summary: each score, and the whole for `read_wandb`."""
    scores = {
        key: value
        for entry in entries.values()
        for key, value in entry["metrics"].items()
        if not key.startswith("client/")
    }
    return scores | {"evaluations": json.dumps(entries)} if entries else {}


def _log_weights(part: Part, weights: Path) -> None:
    import wandb

    name = f"model-{part.session.id}"
    if part.online:
        part.session.log_artifact(str(weights), name=name, type="model")
        return
    # W&B would keep its copy outside the run folder until the upload. This one lies in the part's own folder,
    # under a path that is relative if the run folder's is, so that `wandb sync` finds it on another machine too.
    copies = part.place / Path(part.session.dir).parent.name / "artifact"
    artifact = wandb.Artifact(name, type="model")
    copies.mkdir()
    for path in sorted(weights.glob("*.safetensors")) if weights.is_dir() else [weights]:
        artifact.add_file(str(shutil.copyfile(path, copies / path.name)), policy="immutable")
    part.session.log_artifact(artifact)


def _close_offline_parts(
    folder: Path | None, link: Link, config: Mapping[str, Any], summary: Mapping[str, Any], exit_code: int = 0
) -> None:
    """Earlier parts that are synced later would leave the run with their summary. A last one puts that right."""
    part = Part(folder, link, config, "offline")
    part.session.summary.update(dict(summary))
    part.finish(exit_code)
    warnings.warn(
        f"Some of this run was logged offline. To add it in W&B: {sync_command(part.place)}", stacklevel=2
    )


def add_to_run(folder: Path, values: Mapping[str, Any]) -> None:
    """Put values in the summary of a run folder's W&B run, if it has one."""
    try:
        if (link := Link.read(folder)) is None or link.asked == "disabled":
            return
        mode = choose_mode("offline" if link.asked == "offline" else "auto")
        if (
            values.get("round") != link.ended
        ):  # the summary's round must go on telling which rows have arrived
            values = {key: value for key, value in values.items() if key != "round"}
        if mode != "disabled":
            config = read_run(folder).config
            part = Part(folder, link, config, "offline" if link.mode == "offline" else mode)
            part.session.summary.update(dict(values))
            if part.finish() and part.online and offline.awaits_sync(part.place, link.id):
                _close_offline_parts(folder, link, config, values)
    except Exception as error:
        warnings.warn(f"W&B failed ({error}). The results are in {folder} all the same.", stacklevel=2)
