"""One call of `fit`: prepare the run, start or join the workers, play the rounds and end in good order."""

import errno
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning import LightningModule

from flight import planning
from flight.core import Aggregator, Callback, ClientRule, LocalTraining, Plan, Run, Sampler
from flight.core.codec import copy_to
from flight.core.describe import describe
from flight.core.store import ClientStore
from flight.errors import Interrupted, RunError, SetupError
from flight.evaluation import EarlyStopping
from flight.execution import signals
from flight.execution.hardware import Hardware, choose_precision
from flight.execution.launch import joined
from flight.execution.lean_loop import check_lean
from flight.execution.links import SERVER, Links
from flight.execution.pools import ManyProcesses, OneProcess
from flight.execution.serve import receive, serve
from flight.execution.spawn import spawned
from flight.execution.worker import Brief, Worker
from flight.ranks import find_ranks
from flight.result import Result
from flight.rounds import RoundLoop
from flight.settings import differences
from flight.storage.archive import Archive
from flight.storage.disk import check_disk
from flight.storage.folder import claimed
from flight.storage.identity import describe_module, identity


@dataclass
class Parts:
    """A Federation's checked arguments. `callbacks` holds all of them, the sampler and the aggregator first."""

    model: LightningModule | planning.Factory
    data: list[Any]
    scored: dict[str, list[Any]]
    aggregator: Aggregator
    sampler: Sampler
    rules: list[ClientRule]
    callbacks: list[Callback]
    clients_per_round: int
    local: LocalTraining
    evaluate_every: int
    non_finite: str
    seed: int
    output: Path | None
    workers: int
    hardware: Hardware
    precision: str | int
    cache_bytes: int
    config: Mapping[str, Any] | None
    fresh_states: list[dict[str, Any]] = field(default_factory=list)  # so that a second `fit` starts clean


class Fitting:
    def __init__(self, parts: Parts, rounds: int) -> None:
        self.parts, self.rounds, self.ranks = parts, rounds, find_ranks()
        if self.ranks.size > 1 and parts.workers not in (1, self.ranks.size):
            raise SetupError(
                f"workers={parts.workers}, but {self.ranks.launcher} started {self.ranks.size}. Leave workers unset."
            )
        self.device = parts.hardware.device(self.ranks.local_rank)
        self.precision = choose_precision(parts.precision, self.device)
        self.rules = [*parts.rules, *(rule for callback in parts.callbacks for rule in callback.rules())]
        self.modules = planning.Modules(parts.model, parts.seed, self.rules)

    def complete(self) -> Result:
        with signals.handled(), self.parts.hardware.applied(self.device), joined(self.ranks) as links:
            if links is not None and links.rank != SERVER:
                return self._follow(links)
            with ExitStack() as stack:
                return self._lead(links, stack)

    def prepare(self, schedule_rounds: int | None = None, archive: Archive | None = None) -> Run:
        """The run before round 0, once every part has agreed to it."""
        parts, local, model = self.parts, self.parts.local, self.modules(0)
        length = schedule_rounds or local.schedule_rounds or max(self.rounds, 1)
        if local.schedule_ends and self.rounds > length:
            raise SetupError(
                f"rounds={self.rounds} goes past local.schedule_rounds={length}, after which the {local.schedule} "
                "learning rate is zero. Lower the first or raise the second."
            )
        plan = Plan(
            seed=parts.seed,
            rounds=self.rounds,
            schedule_rounds=length,
            data=parts.data,
            sizes=[len(data) for data in parts.data],
            clients_per_round=parts.clients_per_round,
            local=local,
            precision=self.precision,
            new_model=self.modules,
            model=model,
            same_model=self.modules.same,
            initial=planning.initial_weights(model, local),
            aggregator=parts.aggregator,
            rules=self.rules,
        )
        planning.check_sizes(plan.sizes, model, local)
        if not plan.same_model:
            planning.check_shared_layers(plan)
        if local.loop == "lean":
            check_lean(model, self.precision)
        self.worker = Worker(Brief.of(plan), self.device)
        store = ClientStore(archive and archive.checkpoints.clients, parts.cache_bytes)
        run = Run(plan, self.device, plan.initial.to(self.device), store, OneProcess(self.worker))
        run.folder, run.config = archive and archive.folder, self._config(length)
        for rule in self.rules:
            rule.setup(plan)
        for callback in parts.callbacks:
            callback.setup(run)
        for callback, state in zip(parts.callbacks, parts.fresh_states, strict=False):
            if state:
                callback.load_state_dict(copy_to(state, self.device))
        parts.fresh_states = [copy_to(callback.state_dict(), "cpu") for callback in parts.callbacks]
        return run

    def _lead(self, links: Links | None, stack: ExitStack) -> Result:
        parts, archive = self.parts, None
        if parts.output is not None:
            stack.enter_context(claimed(parts.output))
            archive = Archive(parts.output, self._identity(), self._environment())
            if (initial := archive.initial()) is not None and self.modules.start_from(initial):
                warnings.warn(
                    f"{parts.output} began from other initial weights than this module's, and keeps those. "
                    "To start from these, name another `output`.",
                    stacklevel=4,
                )
        run = self.prepare(archive and archive.schedule_rounds(parts.local, self.rounds), archive)
        if archive is not None:
            archive.restore(run, parts.callbacks)
            if archive.is_finished(run):
                run.status = "finished"
                return Result(run)
        check_disk(run.plan, parts.callbacks, parts.output, parts.cache_bytes)
        with self._recorded(run, archive), ExitStack() as workers:
            if links is not None:
                start = {"length": run.plan.schedule_rounds, "initial": self.modules.tensors()}
                for peer in links.peers:
                    links.send(peer, {**start, "identity": {**self._identity(), **self._environment()}})
            elif parts.workers > 1 and not run.done:
                links = workers.enter_context(spawned(self.worker.brief, parts.hardware, parts.workers))
            if links is not None:
                run.pool = ManyProcesses(self.worker, links)
            self._play(run, archive)
        return Result(run)

    def _follow(self, links: Links) -> Result:
        start = receive(links)
        if start is not None:
            if changes := differences(start["identity"], {**self._identity(), **self._environment()}):
                raise SetupError(
                    f"Rank {links.rank} differs from rank 0 ({'; '.join(changes)}). Start all alike."
                )
            self.modules.start_from(start["initial"])
        run = self.prepare(start and start["length"])
        if start is not None:
            serve(links, self.worker)
        return Result(run, is_server=False)

    def _play(self, run: Run, archive: Archive | None) -> None:
        parts = self.parts
        expected = parts.non_finite == "auto" and any(callback.expects_faults for callback in parts.callbacks)
        exclude = expected or parts.non_finite == "exclude"
        loop = RoundLoop(run, parts.sampler, parts.callbacks, parts.evaluate_every, exclude)
        while not run.done:
            signals.check()
            row = loop.play()
            with signals.deferred():
                if archive is not None:
                    archive.save_round(run, parts.callbacks, row)
                run.rows.append(row)
                if archive is not None:
                    archive.save_summary(run)
                for callback in parts.callbacks:
                    callback.on_row(row, run)
        if archive is not None:
            archive.save_models(run)

    @contextmanager
    def _recorded(self, run: Run, archive: Archive | None) -> Iterator[None]:
        """Tell the callbacks and the summary that the run begins, and how it ends."""
        started: list[Callback] = []
        problem = None
        try:
            with _full_disk(run):
                if archive is not None:
                    archive.begin(run, self.modules.tensors())
                for callback in self.parts.callbacks:
                    started.append(callback)
                    callback.on_fit_start(run)
                yield
            run.status = "finished"
        except BaseException as error:
            run.status = "interrupted" if isinstance(error, Interrupted | KeyboardInterrupt) else "failed"
            problem = str(error) or type(error).__name__
            raise
        finally:
            run.pool = OneProcess(self.worker)
            # "finished" is written last, so that a kill before it leaves the trackers' work to be redone.
            with signals.deferred(), _full_disk(run), suppress(*([OSError] if problem else [])):
                try:
                    for callback in started:
                        callback.on_fit_end(run)
                finally:
                    if archive is not None:
                        archive.save_summary(run, problem)

    def _config(self, schedule_rounds: int | None = None) -> dict[str, Any]:
        parts = self.parts
        config = describe(self._described() if parts.config is None else parts.config)
        if parts.local.schedule_ends and isinstance(config.get("local"), dict):
            config["local"]["schedule_rounds"] = None if schedule_rounds == self.rounds else schedule_rounds
        return {**config, "rounds": self.rounds, "seed": parts.seed}

    def _described(self) -> dict[str, Any]:
        parts = self.parts
        deciding = [callback for callback in parts.callbacks[2:] if callback.affects_results]
        stops_early = any(isinstance(callback, EarlyStopping) for callback in deciding)
        return {
            "model": describe_module(self.modules(0)),
            "aggregator": parts.aggregator,
            "sampler": parts.sampler,
            "rules": {str(index): rule for index, rule in enumerate(parts.rules)},
            "callbacks": {str(index): callback for index, callback in enumerate(deciding)},
            "clients": len(parts.data),
            "clients_per_round": parts.clients_per_round,
            "local": parts.local,
            "precision": self.precision,
            "non_finite": parts.non_finite,
            "evaluate_every": parts.evaluate_every,
            "early_stopping_every": parts.evaluate_every if stops_early else None,
            "workers": parts.workers,
            **vars(parts.hardware),
        }

    def _identity(self) -> dict[str, Any]:
        return identity(self._config(), self.parts.data, self.parts.scored)

    def _environment(self) -> dict[str, Any]:
        hardware = self.parts.hardware
        return {"device": self.device.type, "threads": hardware.threads, "compiled": self.parts.local.compile}


@contextmanager
def _full_disk(run: Run) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise RunError(
            f"The disk is full ({error.filename or run.folder}). Every completed checkpoint is intact: "
            "free some space and repeat the command to continue."
        ) from error
