"""Keeps a run in its folder, and brings it back."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from lightning import LightningModule
from safetensors import SafetensorError, safe_open
from torch import Tensor

from flight.core import Callback, LocalTraining, Round, Run
from flight.core.codec import copy_to
from flight.core.store import Files
from flight.errors import SetupError
from flight.files import write_atomic, write_json
from flight.runfolder import folder as files
from flight.runfolder import history, layout
from flight.runfolder.checkpoint import Checkpoint, Checkpoints
from flight.runfolder.identity import check_identity
from flight.runfolder.settings import differences
from flight.runfolder.states import Owners, load_states, states_of
from flight.runfolder.weights import save_model


class Origin(Protocol):
    """How the run is made that is to use a folder."""

    @property
    def identity(self) -> dict[str, Any]: ...

    @property
    def deciding(self) -> Sequence[Callback]: ...

    @property
    def owners(self) -> Owners: ...

    def identity_in_outline(self) -> dict[str, Any]: ...

    def environment(self) -> dict[str, Any]: ...

    def code(self, model: LightningModule) -> dict[str, Any]: ...


class Archive:
    """A claimed run folder. Nothing in it changes before `begin` or `tidy`."""

    def __init__(self, folder: Path, origin: Origin) -> None:
        self.folder, self._origin = folder, origin
        self._environment = {**origin.environment(), **files.versions()}
        self.checkpoints = Checkpoints(folder / layout.CHECKPOINTS)
        self.saved = self.checkpoints.newest()
        if self.saved is not None:
            present = origin.identity_in_outline() if self.saved.in_outline else origin.identity
            versions = {name: number for name, number in files.versions().items() if name != "flight"}
            before = {name: self.saved.environment.get(name) for name in versions}
            check_identity(self.saved.identity, present, folder, differences(before, versions))
        elif files.count_rows(folder) > 1:
            raise SetupError(
                f"{folder} holds results but no checkpoint, so its run cannot be continued. "
                "Restore `checkpoints`, or name another `output` to start again."
            )
        self._identity, self._owners = origin.identity, origin.owners

    def schedule_rounds(self, local: LocalTraining, rounds: int) -> int | None:
        """The length with which the run first started, if it has."""
        if self.saved is None:
            return None
        frozen = self.saved.schedule_rounds
        if rounds < self.saved.round:
            raise SetupError(
                f"rounds={rounds}, but {self.folder} has already run {self.saved.round}. "
                "Ask for that many or more, or name another `output`."
            )
        if local.schedule_ends and (rounds > frozen or local.schedule_rounds not in (None, frozen)):
            raise SetupError(
                f"The {local.schedule} learning rate of {self.folder} reaches zero after {frozen} rounds, which was "
                f"fixed when the run began. It cannot go on to rounds={rounds} or take another length. Name another "
                "`output`; to leave room for extending a run, start it with a larger local.schedule_rounds."
            )
        return frozen

    def initial(self) -> dict[str, Tensor] | None:
        return None if self.saved is None else self.checkpoints.load_initial(self.saved)

    def restore(self, run: Run) -> None:
        """Bring the stored run back, if there is one, and say in what the present one differs."""
        saved, code = self.saved, self._origin.code(run.plan.model)
        if saved is not None:
            self._load(run, saved)
            for change in history.changes(saved, code, self.folder):
                warnings.warn(change, stacklevel=2)
            before = saved.environment | {"flight": self._environment["flight"]}
            if not run.done and (changes := differences(before, self._environment)):
                warnings.warn(
                    f"The run goes on, but not to the same bits as it would have: {'; '.join(changes)}.",
                    stacklevel=2,
                )
        run.summary.update(history.history(saved, code, plays=not run.done))

    def _load(self, run: Run, saved: Checkpoint) -> None:
        run.rows, idle = files.read_rows(self.folder, saved.round), saved.idle_rounds
        run.idle_rounds = history.idle_in(run.rows, not run.plan.has_global) if idle is None else idle
        run.weights, run.stop_reason = saved.weights.to(run.device), saved.stop_reason
        run.summary.update(saved.summary)
        run.store.reset(self.checkpoints.clients, saved.clients, saved.round)
        deciding = self._origin.deciding
        named = "aggregator._target_" not in saved.identity
        load_states(
            run.plan.callbacks, deciding, self._owners, saved.callbacks, saved.owners, run.device, named
        )

    def is_finished(self, run: Run) -> bool:
        summary = files.read_summary(self.folder)
        ended = summary.get("status") == "finished" and summary.get("round") == len(run.rows) - 1
        return run.done and ended and not run.lacks_last_scores

    def tidy(self, run: Run) -> None:
        """Of a finished run, remove what a kill has left, and write the final models that are lost."""
        files.sweep(self.folder)
        self.save_models(run, only_lost=True)

    def begin(self, run: Run, initial: Mapping[str, Tensor]) -> None:
        files.write_summary(self.folder, run)  # first, as it marks the folder as a run's
        files.write_config(self.folder, run.config)
        files.write_rows(self.folder, run.rows)
        files.sweep(self.folder)
        self.checkpoints.continue_from(self.saved)
        if self.saved is None:
            run.store.move_to(self.checkpoints.clients)
        self._initial = self.checkpoints.save_initial(initial) if self.saved is None else self.saved.initial
        self.saved = None  # its weights need not stay in memory

    def writer(self, run: Run, round: Round) -> Callable[[], Files]:
        """A function that stores the round just played, from copies, so that the next one need not wait for it.

        The row goes first: one that no checkpoint follows is dropped when the run continues.
        """
        flush, summary = run.store.begin_flush(), files.summary_of(run)
        checkpoint = Checkpoint(
            round=round.number,
            weights=copy_to(run.weights),
            callbacks=copy_to(states_of(run.plan.callbacks)),
            clients={},
            initial=self._initial,
            schedule_rounds=run.plan.schedule_rounds,
            stop_reason=run.stop_reason,
            summary=copy_to(run.summary),
            identity=self._identity,
            environment=self._environment,
            owners=self._owners,
            idle_rounds=list(run.idle_rounds),
            in_outline=False,
        )

        def write() -> Files:
            self._save_pictures(round)
            files.append_row(self.folder, round.row)
            checkpoint.clients = flush()
            self.checkpoints.save(checkpoint)
            write_json(self.folder / layout.SUMMARY, summary)
            return checkpoint.clients

        return write

    def save_scores(self, run: Run, round: Round) -> None:
        """Store the last row again, now that it is scored. Its checkpoint stays, for the run to be extended from."""
        self._save_pictures(round)
        files.write_rows(self.folder, [*run.rows[:-1], round.row])

    def _save_pictures(self, round: Round) -> None:
        for name, picture in round.pictures.items():
            write_atomic(layout.picture_path(self.folder, name, round.number), picture)

    def save_summary(self, run: Run, error: str | None = None) -> None:
        files.write_summary(self.folder, run, error)

    def save_models(self, run: Run, only_lost: bool = False) -> None:
        for client in run.plan.scored_clients:
            path = layout.weights_path(self.folder, None, client)
            if not (only_lost and _is_whole(path)):
                save_model(path, run.evaluated_model(client), len(run.rows) - 1)


def _is_whole(path: Path) -> bool:
    try:
        with safe_open(path, "pt"):
            return True
    except (OSError, SafetensorError):
        return False
