"""Mirrors a run's rows to Weights & Biases. Nothing that goes wrong there stops the training."""

import json
import os
import secrets
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flight.core import Callback, Run
from flight.errors import SetupError, check_choice
from flight.files import write_json
from flight.runfolder import layout
from flight.runfolder.history import BEGAN_UNDER
from flight.runfolder.record import CLIENT_NAMES, DIRECTIONS, TRAINED_ON
from flight.runfolder.settings import digest
from flight.tracking import offline
from flight.tracking.confusion import confusion_summary

MODES = ("auto", "online", "offline", "disabled")
MOST_CLIENTS = 100  # with more, per-client keys stay in metrics.jsonl, as they would swamp a W&B project
PATIENCE_SECONDS = 60


class WandbTracker(Callback):
    """One W&B run for each run folder, with `round` as the x axis and each round sent once, across restarts.

    Args:
        mode: "auto" is online if you are logged in and offline if not, unless WANDB_MODE says otherwise.
        group: By default a hash of the settings without the seed, so that an experiment's seeds share it.
        artifact: Log the final weights as an artifact.
    """

    row_may_wait = True

    def __init__(
        self,
        project: str = "flight",
        *,
        mode: str = "auto",
        entity: str | None = None,
        group: str | None = None,
        name: str | None = None,
        tags: Sequence[str] = (),
        artifact: bool = False,
    ) -> None:
        check_choice("wandb.mode", mode, MODES)
        if not project or len(project) > 128 or set(project) & set("/\\#?%:"):
            raise SetupError(f"wandb.project={project!r}: use 1 to 128 characters, and none of / \\ # ? % :")
        self.project, self.mode, self.entity = project, mode, entity
        self.group, self.name, self.tags, self.artifact = group, name, list(tags), artifact
        self._session: Any = None

    def setup(self, run: Run) -> None:
        self._mode = _resolve(self.mode)

    def on_fit_start(self, run: Run) -> None:
        if self._mode == "disabled":
            return
        self._link = _read_link(run.folder) or {
            "id": secrets.token_hex(8),
            "project": self.project,
            "entity": self.entity,
            "uploaded": -1,
        }
        self._link["mode"] = self._mode
        _write_link(run.folder, self._link)  # first, so that a kill cannot leave a W&B run that is not linked
        with self._guarded():
            self._session = _open(
                run.folder,
                self._link,
                config=run.config,
                group=self.group or digest(run.config, without=("seed",)),
                name=self.name or (run.folder and run.folder.name),
                tags=self.tags,
            )
            # Under a sweep's agent W&B chooses these itself.
            self._link.update(
                {key: getattr(self._session, key) or None for key in ("id", "project", "entity")}
            )
            _write_link(run.folder, self._link)
            run.summary["wandb"] = {key: self._link[key] for key in ("id", "project", "entity", "mode")}
            self._session.define_metric("round")
            self._session.define_metric("*", step_metric="round")
            self._session.summary.update({"status": "running", "source": run.summary.get("source")})
            self._sent = self._already_sent(run)
            stored = run.rows
            if run.lacks_last_scores:  # that row is about to come again, with its scores
                stored = run.rows[:-1]
                self._sent.discard(len(stored))
            for row in stored:  # those that a killed process had saved but not yet sent
                self.on_row(row, run)

    def on_row(self, row: Mapping[str, Any], run: Run) -> None:
        if self._session is None or row["round"] in self._sent:
            return
        import wandb

        with self._guarded():
            values = _shown(row, run)
            for path in layout.pictures(run.folder, row["round"]) if run.folder else ():
                values[path.parent.relative_to(run.folder or "").as_posix()] = wandb.Image(str(path))
            self._session.log(values)
            if self._link["mode"] == "online":
                self._link["uploaded"] = row["round"]
                _write_link(run.folder, self._link)

    def on_fit_end(self, run: Run) -> None:
        if self._session is None:
            return
        with self._guarded():
            best = run.summary.get("best")
            ending = {"status": run.status, "stop_reason": run.stop_reason, "rounds": run.plan.rounds}
            copied = (DIRECTIONS, TRAINED_ON, BEGAN_UNDER, CLIENT_NAMES)
            ending |= run.idleness() | {key: run.summary[key] for key in copied if key in run.summary}
            ending |= confusion_summary(run.folder) if run.folder and run.status == "finished" else {}
            self._session.summary.update({**ending, **({"best": best} if best else {})})
            if self.artifact and run.status == "finished" and run.folder is not None:
                weights = run.folder / (layout.CLIENT_MODELS if run.plan.personal else layout.MODEL)
                self._session.log_artifact(str(weights), name=f"model-{self._link['id']}", type="model")
            if run.status == "interrupted":
                self._session.mark_preempting()
            session, self._session = self._session, None
            session.finish(exit_code=0 if run.status == "finished" else 1)

    def _already_sent(self, run: Run) -> set[int]:
        # Online, the server knows best: a killed process may not have uploaded all that it had handed over.
        online = self._link["mode"] == "online"
        last = self._session.summary.get("round", -1) if online else self._link["uploaded"]
        stored = offline.history(run.folder / layout.WANDB) if run.folder else ()
        return {*range(int(last) + 1), *(row["round"] for row in stored if "round" in row)}

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            warnings.warn(
                f"W&B failed ({type(error).__name__}: {error}). Training goes on, and metrics.jsonl is complete.",
                stacklevel=3,
            )
            session, self._session = self._session, None
            if session is not None:
                with self._guarded():
                    session.finish(exit_code=1)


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


def add_to_run(folder: Path, values: Mapping[str, Any]) -> None:
    """Put values in the summary of a run folder's W&B run, if it has one."""
    if (link := _read_link(folder)) is None:
        return
    try:
        link["mode"] = "offline" if link["mode"] == "offline" else _resolve("auto")
        if link["mode"] != "disabled":
            session = _open(folder, link)
            session.summary.update(dict(values))
            session.finish()
    except Exception as error:
        warnings.warn(f"W&B failed ({error}). The results are in {folder} all the same.", stacklevel=2)


def _resolve(mode: str) -> str:
    if mode == "auto" and os.environ.get("WANDB_MODE") in ("offline", "dryrun", "disabled"):
        return os.environ["WANDB_MODE"].replace("dryrun", "offline")
    if mode in ("offline", "disabled"):
        return mode
    if _logged_in():
        return "online"
    if mode == "online":
        raise SetupError(
            "wandb.mode=online, but you are not logged in. Run `wandb login`, or use wandb.mode=offline."
        )
    return "offline"


def _logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    from wandb.sdk.lib.wbauth import read_netrc_auth

    return bool(read_netrc_auth(host=os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")))


def _open(folder: Path | None, link: dict[str, Any], **options: Any) -> Any:
    """Start or resume the run. If the server cannot be reached, go on offline, to be synced later."""
    online = link["mode"] == "online"
    if not online:
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # W&B reads it only from there, and would call home
        _wait_for_new_name(folder, link["id"])
    import wandb

    settings = wandb.Settings(
        silent=not online,
        console="off",
        init_timeout=PATIENCE_SECONDS,
        finish_timeout=PATIENCE_SECONDS,
        **({} if online else {"x_disable_stats": True, "x_disable_meta": True, "x_save_requirements": False}),
    )
    place = {key: link[key] for key in ("id", "project", "entity", "mode")}
    try:
        resume: Any = "allow" if online else None
        session = wandb.init(
            **place, **options, dir=folder, resume=resume, reinit="create_new", settings=settings
        )
    except Exception as error:
        if not online:
            raise
        warnings.warn(
            f"W&B cannot be reached ({error}). Logging offline; `wandb sync` uploads it.", stacklevel=2
        )
        link["mode"] = "offline"
        return _open(folder, link, **options)
    return session


def _wait_for_new_name(folder: Path | None, id: str) -> None:
    """An offline part is named after the second in which it starts, and must not take an earlier part's name."""
    while folder and (folder / layout.WANDB / time.strftime(f"offline-run-%Y%m%d_%H%M%S-{id}")).exists():
        time.sleep(0.1)


def _read_link(folder: Path | None) -> dict[str, Any] | None:
    path = folder and folder / layout.WANDB_LINK
    return json.loads(path.read_bytes()) if path and path.exists() else None


def _write_link(folder: Path | None, link: Mapping[str, Any]) -> None:
    if folder is not None:
        write_json(folder / layout.WANDB_LINK, dict(link))
