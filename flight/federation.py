"""A federated experiment, from its parts to its result."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning import LightningModule

from flight.aggregators import FedAvg
from flight.core import Aggregator, Callback, ClientRule, LocalTraining, Run, Sampler
from flight.core.hardware import Hardware
from flight.errors import SetupError, check_choice, check_count, check_flag
from flight.errors.limits import check_path, check_rounds, check_threads, check_workers
from flight.errors.types import typed
from flight.evaluation.defaults import default_monitors
from flight.runfolder.settings import Composed
from flight.samplers import Uniform
from flight.server import planning
from flight.server.arguments import Arguments
from flight.server.fitting import Fitting
from flight.server.opening import Opener
from flight.server.result import Result
from flight.server.scored import check_scored
from flight.tracking.accounts import Accounts
from flight.tracking.loggers import check_loggers
from flight.tracking.progress import Heading, Progress
from flight.workers.ranks import find_ranks


@typed
class Federation:
    """Clients that train one kind of module together.

    Args:
        model: Any LightningModule, which is copied and never changed; or a function from a client's id to its
            module, which is called with torch seeded from `seed`.
        datasets: Each client's training data: a map-style data set, a DataLoader, or a LightningDataModule, which also
            brings its validation and test loaders. Any of the scored sets below may be one of these too.
        aggregator: By default FedAvg.
        sampler: By default uniform, without repeats.
        rules: Client rules, applied in this order and before those that callbacks supply.
        callbacks: Simulated faults, monitors, trackers and early stopping.
        clients_per_round: A count, or as a float a fraction. By default all.
        local: A visit's budget, schedule and loop. By default one epoch.
        test_data: Scored as `test/...`, by the global model or else by every client's. The sets of a dict are
            pooled, and each is also scored as `site/<name>/test/...`, except one under None.
        client_test_data: Instead of `test_data`, a set for each client.
        validation_data: A hold-out for each client, scored as `val/...`.
        knn_data: (bank, queries) of labelled examples, scored as `knn/top1` on the module's `encode`.
        evaluate_every: Rounds between evaluations. The first and the last round always have one.
        non_finite: Whether an update with NaN or infinity should "stop" the run, or whether to "exclude" it.
            "auto" excludes only if a callback expects faults.
        seed: Decides sampling, shuffling, augmentation and dropout.
        output: The run folder. If it holds this run already, `fit` continues it. None keeps nothing.
        workers: Processes on this machine. Under torchrun or srun the ranks are the workers.
        threads: CPU threads for each worker. Results depend on it, but not on `workers`.
        accelerator: "auto" (CUDA if there is any, else the CPU), "cpu", "gpu", "cuda" or "mps".
        precision: "32-true", "bf16-mixed" or "16-mixed".
        deterministic: On CUDA, ask for repeatable kernels, which are slower. torch warns where it has none.
        cache_mb: Client state held in memory; the rest lies on disk. A GPU holds some besides.
        progress: Show a progress bar or, without a terminal, a line for each round.
        config: Further settings that define the experiment, such as how you partitioned the data. They are
            recorded, compared on resuming, and used by `compare`.
        unseen_data: An (adaptation set, test set) for each client that takes no part, in a list or in a dict by
            name. They are scored as `unseen/...`. Only a personal rule needs the adaptation set, which may be None.
        client_names: A name for each client, such as its site's, for metrics and tables.
        class_names: A name for each class, from label 0, for the confusion matrix.
        loggers: Lightning's loggers, such as a `CSVLogger`. Each gets every round's numbers once, with the
            round as the step.
        send_frozen: If false, parameters that need no gradient are neither sent nor counted, and a change to
            one is an error. The results are the same.
    """

    def __init__(
        self,
        model: LightningModule | planning.Factory,
        datasets: Sequence[Any],
        *,
        aggregator: Aggregator | None = None,
        sampler: Sampler | None = None,
        rules: Sequence[ClientRule] = (),
        callbacks: Sequence[Callback] = (),
        clients_per_round: int | float | None = None,
        local: LocalTraining | None = None,
        test_data: Any = None,
        client_test_data: Sequence[Any] | None = None,
        validation_data: Sequence[Any] | None = None,
        knn_data: tuple[Any, Any] | None = None,
        evaluate_every: int = 1,
        non_finite: str = "auto",
        seed: int = 0,
        output: str | os.PathLike[str] | None = None,
        workers: int = 1,
        threads: int = 1,
        accelerator: str = "auto",
        precision: str | int = "32-true",
        deterministic: bool = True,
        cache_mb: int = 512,
        progress: bool = True,
        config: Mapping[str, Any] | None = None,
        unseen_data: Sequence[Any] | Mapping[Any, Any] | None = None,
        client_names: Sequence[Any] | None = None,
        class_names: Sequence[Any] | None = None,
        loggers: Sequence[Any] = (),
        send_frozen: bool = True,
    ) -> None:
        check_count("seed", seed, least=0)
        opener = Opener(local.collate_fn if local else None, int(seed))
        data = planning.check_datasets("datasets", opener.each("datasets", datasets, "train"))
        check_count("workers", workers)
        if find_ranks().size == 1:
            check_workers(workers)
        check_threads(threads)
        if output is not None:
            check_path("output", output)
        check_count("evaluate_every", evaluate_every)
        check_count("cache_mb", cache_mb, least=0)
        check_choice("non_finite", non_finite, ("auto", "stop", "exclude"))
        aggregator = FedAvg() if aggregator is None else aggregator
        sampler = Uniform() if sampler is None else sampler
        for name, parts in (("rules", rules), ("callbacks", callbacks)):
            if not isinstance(parts, Sequence):
                raise SetupError(f"{name} is a {type(parts).__name__}: give a list, as their order matters.")
            for part in parts:
                if isinstance(part, Aggregator | Sampler):
                    raise SetupError(
                        f"{type(part).__name__} is among the callbacks: pass it as aggregator= or sampler=."
                    )
        own_val = opener.brought(datasets, "val", model, validation_data is not None)
        own_test = opener.brought(
            datasets, "test", model, test_data is not None or client_test_data is not None
        )
        scored = check_scored(
            len(data),
            (opener.each if isinstance(test_data, Mapping) else opener.one)("test_data", test_data, "test"),
            own_test or opener.each("client_test_data", client_test_data, "test"),
            own_val or opener.each("validation_data", validation_data, "val"),
            opener.for_knn(knn_data),
            opener.pairs("unseen_data", unseen_data),
            client_names,
            class_names,
        )
        self._may_stop = bool(callbacks)
        monitors = default_monitors(model, data, scored, callbacks)
        self._given = Arguments(
            model=model,
            data=data,
            scored=scored.by_kind(),
            aggregator=aggregator,
            sampler=sampler,
            rules=list(rules),
            callbacks=[
                sampler,
                aggregator,
                Accounts(),
                *monitors,
                *callbacks,
                *([Heading()] if progress or isinstance(config, Composed) else []),
                *([Progress()] if progress else []),
            ],
            clients_per_round=planning.cohort_size(clients_per_round, len(data)),
            local=local or LocalTraining(),
            evaluate_every=evaluate_every,
            non_finite=non_finite,
            seed=int(seed),
            output=None if output is None else Path(output).expanduser(),
            workers=workers,
            hardware=Hardware(accelerator, threads, deterministic),
            precision=precision,
            cache_bytes=int(cache_mb) * 2**20,
            config=config or {},
            loggers=check_loggers(loggers),
            send_frozen=bool(send_frozen),
        )

    def fit(self, rounds: int, overwrite: bool = False) -> Result:
        """Train until `rounds` rounds are done in all, counting those that `output` holds already.

        Args:
            rounds: With 0, the untrained module is only scored.
            overwrite: Replace the run in `output` instead of continuing it. That run is kept if this one is
                refused, and continued if Slurm or torchrun has restarted the job.
        """
        check_rounds(rounds, self._may_stop)
        check_flag("overwrite", overwrite)
        return Fitting(self._given, int(rounds), overwrite).complete()

    def check(self, rounds: int) -> Run:
        """Make the start-up checks of `fit`, and return the run as it is before round 0. `output` is not touched."""
        check_rounds(rounds, self._may_stop)
        return Fitting(self._given, int(rounds)).prepare()
