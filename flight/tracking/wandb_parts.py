"""A run folder's W&B run. Each start of training, and each evaluation, adds a part to it."""

import json
import os
import shlex
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from flight.files import write_json
from flight.runfolder import layout
from flight.runfolder.record import UNSWEPT
from flight.tracking import offline
from flight.tracking.wandb_account import own_settings

PATIENCE_SECONDS = 60
AUTO_PATIENCE_SECONDS = 10  # for the server's first answer, if the user did not ask for "online"


@dataclass
class Link:
    """Which W&B run a folder has, what all its parts must agree on, and how much it holds."""

    id: str
    project: str
    entity: str | None = None
    mode: str = "offline"  # of the last training
    asked: str | None = None  # flight's setting in the latest command, which may be "auto"
    group: str | None = None
    name: str | None = None
    tags: list[str] | None = None
    swept: dict[str, Any] | None = None  # the values that a sweep drew for it
    uploaded: int = -1  # the last round that the server is known to have
    ended: int | None = None  # the round after which its last training closed it in good order
    unscored: int | None = None  # a last round that is scored afterwards, until it has been sent again

    @staticmethod
    def read(folder: Path | None) -> "Link | None":
        if folder is None or not (folder / layout.WANDB_LINK).exists():
            return None
        link = Link(**json.loads((folder / layout.WANDB_LINK).read_bytes()))
        if link.asked is None:  # an earlier release wrote it, and left the rest to W&B's own files
            link.asked, place = link.mode, folder / layout.WANDB
            link.ended = max([link.uploaded, *offline.rounds(place, link.id)])
            if start := offline.start(place, link.id):
                link.group, link.name = start.run_group or None, start.display_name or None
                link.tags = list(start.tags)
        return link

    def write(self, folder: Path | None) -> None:
        if folder is not None:
            write_json(folder / layout.WANDB_LINK, asdict(self))


class Part:
    """An open part. It is offline if `mode` says so, or if the server does not open it.

    Attributes:
        session: W&B's own object for the run.
        online: Whether the server is told at once.
        place: The folder of the run's parts.
    """

    def __init__(self, folder: Path | None, link: Link, config: Mapping[str, Any], mode: str) -> None:
        from wandb.sdk.wandb_setup import singleton

        self._folder, self._link, self.online = folder, link, mode == "online"
        self.place = folder / layout.WANDB if folder else Path(own_settings().wandb_dir)
        config = dict(config) if link.swept is None else {**config, **link.swept, UNSWEPT: dict(config)}
        # A sweep's function in Python opens its trial itself, to read the values drawn, and W&B opens no id twice.
        self.session: Any = singleton().most_recent_active_run
        self._is_borrowed = self.session is not None and self.session.id == link.id
        if not self._is_borrowed:
            self.session = self._open(config)
        elif self.online or self.session.offline:
            self.online = not self.session.offline
            self.session.config.setdefaults(config)
        else:
            raise RuntimeError(f"the run {link.id} is already open online, and flight is to stay offline")
        self.session.define_metric("round")
        self.session.define_metric("*", step_metric="round")

    def finish(self, exit_code: int = 0) -> bool:
        """Close the part. If the server did not get all of it, say what to do and return False."""
        try:
            if not self._is_borrowed:
                self.session.finish(exit_code=exit_code)
        except TimeoutError:
            if not self.online:
                raise
            newest = max(self.place.glob(f"run-*-{self._link.id}*"), default=self.place)
            warnings.warn(
                "The upload to W&B did not finish, so its run may lack rounds or files. To complete it: "
                f"wandb sync --include-online {shlex.quote(str(newest))}",
                stacklevel=2,
            )
            return False
        return True

    def _open(self, config: dict[str, Any]) -> Any:
        if self.online:
            try:
                return self._init(config)
            except Exception as error:
                self.online, reason = False, " ".join(str(error).split())
                warnings.warn(
                    f"W&B cannot be reached ({reason}). Logging offline. To upload the run later: "
                    f"{sync_command(self.place)}",
                    stacklevel=2,
                )
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # W&B reads it only from there, and would call home
        return self._init(config)

    def _init(self, config: dict[str, Any]) -> Any:
        import wandb
        from wandb.sdk.wandb_setup import singleton

        link = self._link
        try:
            return wandb.init(
                id=link.id,
                project=link.project,
                entity=link.entity,
                group=link.group,
                name=link.name,
                tags=link.tags or [],
                config=config,
                # W&B's own process writes the part, and stays in the working directory in which it began.
                dir=self._folder and self._folder.absolute(),
                mode="online" if self.online else "offline",
                resume="allow",  # offline too: `wandb sync` appends only the parts that say so
                reinit="create_new",
                settings=wandb.Settings(**self._settings()),
            )
        except BaseException:
            # W&B keeps the id of a run that it failed to open. `wandb.teardown` would end the user's own runs too.
            with suppress(Exception):
                singleton().assert_service().inform_finish(link.id)
            raise

    def _settings(self) -> dict[str, Any]:
        own, hurried = own_settings(), self.online and self._link.asked == "auto"
        limits = {
            "init_timeout": AUTO_PATIENCE_SECONDS if hurried else PATIENCE_SECONDS,
            "finish_timeout": PATIENCE_SECONDS,
        }
        settings: dict[str, Any] = {
            **{key: getattr(own, key) if key in own.model_fields_set else limits[key] for key in limits},
            "finish_timeout_raises": True,
            # Only with such a function does `finish` wait until the part is written.
            "backup_sync_dir_fn": lambda _: None,
            "console": "off",
        }
        if self.online:
            # Unless it is quiet, W&B first spends up to ten seconds on asking for the user's name.
            return settings | {"base_url": own.base_url, "quiet": True}
        return settings | {
            "silent": True,
            "x_disable_stats": True,
            "x_disable_meta": True,
            "x_save_requirements": False,
        }


def sync_command(place: Path) -> str:
    return f"wandb sync {shlex.quote(str(place))}/offline-run-*"
