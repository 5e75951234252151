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
    """A federated experiment: clients with data of their own, which train one kind of module together.

    In each round a sampler draws some clients, each trains the shared weights on its own data, and an aggregator
    combines their updates into the next weights.

    ```python
    federation = Federation(model, datasets, test_data=test, output="runs/mine")
    result = federation.fit(rounds=10)
    ```

    Args:
        model: Any LightningModule, which flight copies and never changes. If clients need different modules, give a
            function from a client's id to its module, which is called with torch seeded from `seed`.
        datasets: A list with each client's training data, whose place in the list is the client's id. An entry is a
            map-style data set, a DataLoader, or a LightningDataModule, which also brings its validation and test
            loaders. The sets that are scored may take any of these forms too.
        aggregator: What combines the clients' updates. By default it is `FedAvg`.
        sampler: What draws each round's clients. By default it is `Uniform`.
        rules: Client rules, which change how every client trains. They act in this order, and before those that
            callbacks supply.
        callbacks: Code that runs on the server, such as simulated faults, monitors, trackers and early stopping.
        clients_per_round: How many clients train in a round. An int is a count and a float is a fraction, so 1 is one
            client and 1.0 is all. By default all train.
        local: How a client trains in one visit. By default it makes one pass over its data.
        test_data: A test set, which gives the metrics `test/...`. It scores the global model or, if clients have
            their own, each of those. If it is a dict of sets by site, they are pooled, and each is also scored as
            `site/<name>/test/...`, except one under the key None.
        client_test_data: A test set for each client, instead of `test_data`.
        validation_data: A held-out set for each client, which gives the metrics `val/...`.
        knn_data: A pair of labelled sets, (bank, queries), which gives the metric `knn/top1`. Each query is
            classified by its nearest neighbours in the bank, on the features from the module's `encode`.
        evaluate_every: The number of rounds from one evaluation to the next. Round 0 and the last round are always
            evaluated.
        non_finite: What an update with NaN or infinity does. "stop" ends the run with an error, and "exclude" leaves
            the update out. "auto" excludes if a callback expects faults, and otherwise stops.
        seed: The seed of sampling, shuffling, augmentation and dropout. A module that you built keeps the initial
            weights that it has.
        output: The run folder, for metrics, checkpoints and final weights. If it already holds this run, `fit`
            continues it. With None, nothing is kept on disk.
        workers: The number of processes on this machine that share a round's clients. Under torchrun or srun, leave
            it alone: the ranks are the workers.
        threads: The number of CPU threads for each worker. Results depend on it by rounding, but not on `workers`.
        accelerator: Where to train: "cpu", "gpu", "cuda" or "mps". "auto" is CUDA if there is any, else the CPU.
        precision: The precision of training: "32-true", "bf16-mixed" or "16-mixed".
        deterministic: Whether to ask CUDA for repeatable kernels, which are slower. torch warns where it has none.
        cache_mb: How many megabytes of the clients' state are held in memory. The rest lies on disk, and a GPU holds
            some besides.
        progress: Whether to show a progress bar or, without a terminal, a line for each round.
        config: Further settings that define the experiment, such as how you partitioned the data. They are recorded
            in the run folder, must be the same when the run is continued, and tell runs apart in tables.
        unseen_data: Data of clients that never train, which give the metrics `unseen/...`. Give a pair of (adaptation
            set, test set) for each, in a list or in a dict by name. The adaptation set may be None, unless a personal
            rule trains on it or an encoder needs it as its kNN bank.
        client_names: A name for each client, such as that of its site, for metrics and tables.
        class_names: A name for each class, from label 0, for the confusion matrix.
        loggers: Loggers of Lightning, such as a `CSVLogger`. Each gets every round's numbers once, with the round as
            the step.
        send_frozen: If false, parameters that need no gradient are neither sent nor counted as traffic, and a change
            to one is an error. The results are the same.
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
        """Train the clients, or continue the run that `output` holds, and return the result.

        Args:
            rounds: The number of rounds to reach, counting those that `output` holds already. With 0, the untrained
                module is only scored.
            overwrite: Whether to replace the run in `output` instead of continuing it. That run is kept if this one
                is refused, and is continued all the same if Slurm or torchrun has restarted the job.

        Raises:
            SetupError: The parts do not fit each other, or `output` holds a different run.
            RunError: The run cannot go on, for instance because an update holds NaN.
            Interrupted: A signal stopped the run. Its `result` holds the rounds that were completed.
        """
        check_rounds(rounds, self._may_stop)
        check_flag("overwrite", overwrite)
        return Fitting(self._given, int(rounds), overwrite).complete()

    def check(self, rounds: int) -> Run:
        """Make the start-up checks of `fit` without training, and without touching `output`.

        Args:
            rounds: The number of rounds that you mean to give to `fit`.

        Returns:
            The run as it is before round 0. Its `plan` shows, for instance, which tensors are shared.
        """
        check_rounds(rounds, self._may_stop)
        return Fitting(self._given, int(rounds)).prepare()
