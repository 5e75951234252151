"""One call of `fit`: prepare the run, start or join the workers, play the rounds and end in good order."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from flight.client.choice import choose_loop, new_engine
from flight.client.engine import Brief
from flight.core import Callback, Plan, Run, signals
from flight.core.callback import check_hooks
from flight.core.codec import copy_to
from flight.core.contracts import BringsCallbacks, BringsRules, offers
from flight.core.hardware import choose_precision, free_bytes
from flight.core.store import ClientStore
from flight.errors import Interrupted, RunError, SetupError
from flight.files import ONLY_FROM_WRITES, WriteError
from flight.runfolder.archive import Archive
from flight.runfolder.disk import check_disk
from flight.runfolder.folder import claimed, holds_run, read_summary
from flight.runfolder.replacing import discard_replaced, recover, replacing
from flight.runfolder.settings import differences
from flight.server import planning, restarts
from flight.server.arguments import Arguments
from flight.server.final_models import FinalModels
from flight.server.frozen import FrozenHint, OneBase, StaysFrozen
from flight.server.guard import Guard
from flight.server.interruption import PartialResult
from flight.server.provenance import Provenance
from flight.server.publishing import Publisher
from flight.server.result import Result
from flight.server.rounds import RoundLoop
from flight.tracking.loggers import Loggers
from flight.tracking.wandb import WandbTracker
from flight.workers.launch import joined
from flight.workers.links import SERVER, Links
from flight.workers.pools import ManyProcesses, OneProcess
from flight.workers.ranks import find_ranks
from flight.workers.serve import receive, serve
from flight.workers.spawn import spawned

STATE_SHARE = 0.2  # of a GPU's free memory, for clients' state


class Fitting:
    def __init__(self, given: Arguments, rounds: int, overwrite: bool = False) -> None:
        self.given, self.rounds, self.overwrite, self.ranks = given, rounds, overwrite, find_ranks()
        self._drop_replaced: Callable[[], None] = lambda: None
        self._ending = ExitStack()
        self._partial = PartialResult()
        if self.ranks.size > 1 and given.workers not in (1, self.ranks.size):
            raise SetupError(
                f"workers={given.workers}, but {self.ranks.launcher} started {self.ranks.size}. Leave workers unset."
            )
        self.device = given.hardware.device(self.ranks.local_rank)
        self.precision = choose_precision(given.precision, self.device)
        supplied = [list(callback.rules()) for callback in given.callbacks]
        self.rules = [*given.rules, *(rule for rules in supplied for rule in rules)]
        modules = planning.Modules if given.send_frozen else OneBase
        self.modules = modules(given.model, given.seed, self.rules, len(given.data))
        self.loggers = Loggers(given.loggers)
        if offers(model := self.modules(0), BringsRules):
            self.rules[:0] = model.client_rules()
        for callback in model.server_callbacks() if offers(model, BringsCallbacks) else ():
            self.given = given = replace(given, callbacks=[*given.callbacks, callback])
            supplied.append(list(callback.rules()))
            self.rules += supplied[-1]
        self.provenance = Provenance(given, supplied, self.modules, self.device, self.precision, rounds)

    def complete(self) -> Result:
        with (
            self._partial.attached(),
            signals.handled(),
            self.given.hardware.applied(self.device),
            joined(self.ranks) as links,
            self._ending,
        ):
            if links is not None and links.rank != SERVER:
                return self._follow(links)
            with _write_errors(self.given.output, self.overwrite), ExitStack() as stack:
                result = self._lead(links, stack)
            signals.check()  # one that came during the last save must still end a sweep
            return result

    def prepare(self, schedule_rounds: int | None = None, folder: Path | None = None) -> Run:
        """The run before round 0, once every part has agreed to it."""
        given, local, model = self.given, self.given.local, self.modules(0)
        length = schedule_rounds or local.schedule_rounds or max(self.rounds, 1)
        if local.schedule_ends and self.rounds > length:
            raise SetupError(
                f"rounds={self.rounds} goes past local.schedule_rounds={length}, after which the {local.schedule} "
                "learning rate is zero. Lower the first or raise the second."
            )
        plan = Plan(
            seed=given.seed,
            rounds=self.rounds,
            schedule_rounds=length,
            data=given.data,
            sizes=[len(data) for data in given.data],
            clients_per_round=given.clients_per_round,
            evaluate_every=given.evaluate_every,
            local=local,
            precision=self.precision,
            new_model=self.modules,
            model=model,
            same_model=self.modules.same,
            initial=planning.initial_weights(model, local),
            aggregator=given.aggregator,
            rules=self.rules,
            callbacks=given.callbacks,
        )
        if isinstance(self.modules, OneBase):
            plan = self.modules.left_out_of(plan)
        planning.check_sizes(plan)
        planning.warn_of_oddities(plan)
        if not plan.same_model:
            planning.check_shared_layers(plan)
        plan = choose_loop(plan, self.device)
        self.engine = new_engine(Brief.of(plan), self.device)
        self._ending.callback(self.engine.brief.readers.close)
        # Until the run begins, nothing may touch its folder.
        store = ClientStore(None, given.cache_bytes, int(STATE_SHARE * free_bytes(self.device)))
        run = Run(plan, self.device, plan.initial.to(self.device), store, OneProcess(self.engine))
        run.folder, run.config = folder, self.provenance.config(length)
        for rule in self.rules:
            rule.setup(plan)
        for callback in given.callbacks:
            callback.setup(run)
        check_hooks(plan)
        for callback, state in zip(given.callbacks, given.fresh_states, strict=False):
            if state:
                callback.load_state_dict(copy_to(state, self.device))
        given.fresh_states[:] = [copy_to(callback.state_dict(), "cpu") for callback in given.callbacks]
        return run

    def _lead(self, links: Links | None, stack: ExitStack) -> Result:
        given, archive = self.given, None
        if given.output is not None:
            archive = self._open(given.output, stack)
            if (initial := archive.initial()) is not None and self.modules.start_from(initial):
                warnings.warn(
                    f"{given.output} began from other initial weights than this module's, and keeps those. "
                    "To start from these, name another `output`.",
                    stacklevel=4,
                )
        frozen = archive.schedule_rounds(given.local, self.rounds) if archive else None
        if frozen and given.local.count and given.local.schedule_rounds not in (None, frozen):
            raise SetupError(
                f"local.schedule_rounds={given.local.schedule_rounds}, but {given.output} began with {frozen}, over "
                "which local.count=run counts. Keep that length, or name another `output`."
            )
        run = self.prepare(frozen, given.output)
        if archive is not None:
            archive.restore(run)
            run.summary.update({restarts.LAUNCH: launch} if (launch := restarts.launch()) else {})
            if run.done:
                _say_nothing_is_left(run)
            if archive.is_finished(run):
                run.status = "finished"
                archive.tidy(run)
                for tracker in (*given.callbacks, self.loggers):
                    if isinstance(tracker, WandbTracker | Loggers):
                        tracker.catch_up(run)
                return Result(run, FinalModels(run), was_finished=True)
            stack.callback(self.provenance.note_drift)
        self._partial.follow(run)
        check_disk(run.plan, given.output, given.cache_bytes)
        self.guard = Guard(run, self.engine.brief, spawns=given.workers > 1, launched=links is not None)
        with self._recorded(run, archive), ExitStack() as workers:
            if links is not None:
                start = {"length": run.plan.schedule_rounds, "initial": self.modules.tensors()}
                for peer in links.peers:
                    links.send(peer, {**start, "agreed": self.provenance.agreed()})
            elif given.workers > 1 and not run.done:
                links = workers.enter_context(spawned(self.engine.brief, given.hardware, given.workers))
            if links is not None:
                run.pool = ManyProcesses(self.engine, links)
            self._play(run, archive)
            models = FinalModels(run)  # before `on_fit_end` can change anything
        return Result(run, models)

    def _open(self, folder: Path, stack: ExitStack) -> Archive:
        """Claim the folder and, if it is to be overwritten, set its run aside."""
        stack.enter_context(claimed(folder))
        recover(folder)
        discard_replaced(folder)
        if self.overwrite and holds_run(folder):
            if who := restarts.restarted(read_summary(folder)):
                warnings.warn(
                    f"{who} this job, so the run in {folder} is continued and not overwritten. If the job had "
                    "not yet come to replace it, it is still the earlier run: submit the job anew.",
                    stacklevel=5,
                )
            else:
                self._drop_replaced = stack.enter_context(replacing(folder))
        if not holds_run(folder):
            self.provenance.forget_drift()
        return Archive(folder, self.provenance)

    def _follow(self, links: Links) -> Result:
        start = receive(links)
        if start is not None:
            if changes := differences(start["agreed"], self.provenance.agreed()):
                raise SetupError(
                    f"Rank {links.rank} differs from rank 0 ({'; '.join(changes)}). Start all alike."
                )
            self.modules.start_from(start["initial"])
        run = self.prepare(start["length"] if start else None)
        if start is not None:
            serve(links, self.engine)
        return Result(run, None)

    def _play(self, run: Run, archive: Archive | None) -> None:
        given = self.given
        expected = given.non_finite == "auto" and any(callback.expects_faults for callback in given.callbacks)
        exclude = expected or given.non_finite == "exclude"
        with Publisher(run, archive, [*given.callbacks, self.loggers]) as publisher:
            frozen = FrozenHint() if given.send_frozen else StaysFrozen()
            callbacks = [frozen, *given.callbacks, self.guard.begun(), publisher]
            loop = RoundLoop(run, given.sampler, given.aggregator, callbacks, exclude)
            if run.lacks_last_scores:
                publisher.publish_scores(loop.score_last())
            while not run.done:
                signals.check()
                self._partial.before_round()
                publisher.publish(round := loop.play())
                if round.number and round.evaluated:  # every part has had its chance to refuse
                    self._drop_replaced()
        if archive is not None:
            archive.save_models(run)

    @contextmanager
    def _recorded(self, run: Run, archive: Archive | None) -> Iterator[None]:
        """Tell the callbacks and the summary that the run begins, and how it ends."""
        started: list[Callback] = []
        problem = None
        try:
            if archive is not None:
                archive.begin(run, self.modules.tensors())
            for callback in (*self.given.callbacks, self.loggers):
                started.append(callback)
                callback.on_fit_start(run)
            yield
            run.status = "finished"
        except BaseException as error:
            run.status = "interrupted" if isinstance(error, Interrupted | KeyboardInterrupt) else "failed"
            problem = str(error) or type(error).__name__
            raise
        finally:
            run.pool = OneProcess(self.engine)
            # "finished" is written last, so that a kill before it leaves the trackers' work to be redone.
            with signals.deferred(), suppress(*([OSError] if problem else [])):
                try:
                    for callback in started:
                        callback.on_fit_end(run)
                finally:
                    if archive is not None:
                        archive.save_summary(run, problem)


def _say_nothing_is_left(run: Run) -> None:
    idle = "" if run.idleness()["trained"] else " None of them changed a weight."
    rounds = f"{len(run.rows) - 1} round{'s' * (len(run.rows) != 2)}"
    print(
        f"Trained nothing: {run.folder} is already finished after {rounds}, and these are their "
        f"results.{idle} To train it again, use overwrite=True or --overwrite.",
        file=sys.stderr,
        flush=True,
    )


@contextmanager
def _write_errors(folder: Path | None, overwrites: bool) -> Iterator[None]:
    """Turn a failure of the disk into a message. Any other OSError is a fault in code, and keeps its traceback."""
    try:
        yield
    except OSError as error:
        place = Path(error.filename) if isinstance(error.filename, str | Path) else None
        inside = folder and place and place.absolute().is_relative_to(folder.absolute())
        lacking = isinstance(error, FileNotFoundError)
        if not (isinstance(error, WriteError) or error.errno in ONLY_FROM_WRITES or (inside and not lacking)):
            raise
        again = "repeat the command, without overwriting," if overwrites else "repeat the command"
        intact = f" Every completed checkpoint is intact: {again} to continue." if folder else ""
        raise RunError(f"{WriteError(error.errno, error.strerror, place or folder)}{intact}") from error
