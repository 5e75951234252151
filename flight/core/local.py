"""How a client trains in one visit."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from flight.core.contracts import LOOPS
from flight.core.flavours import is_a
from flight.core.loaders import Loaded
from flight.errors import SetupError, check_choice, check_count, check_positive, check_range
from flight.errors.types import typed

SCHEDULES = ("constant", "cosine", "linear", "exponential")


@typed
@dataclass(frozen=True, kw_only=True)
class LocalTraining:
    """How a client trains in one visit: for how long, on what batches, and in which loop.

    The optimiser and its learning rate come from the module's `configure_optimizers`.

    Args:
        epochs: The number of passes over the client's data, which are shuffled anew for each. If neither this nor
            `steps` is set, a visit makes one pass.
        steps: A number of optimiser steps, instead of `epochs`. The data are shuffled anew whenever they run out.
        batch_size: The number of examples in a batch. A client with fewer trains on one short batch.
        drop_last: Whether to drop an epoch's last batch if it is short. A last batch of one example is always
            dropped.
        accumulate: The number of batches whose gradients are accumulated for one optimiser step.
        loop: What runs the training. "lightning" is a real Trainer. "lean" gives the same bits with less overhead,
            and so does "graph", which replays each step as a CUDA graph. "auto" is "lean" if the module and all rules
            have declared it safe, and otherwise "lightning".
        schedule: How the module's learning rate is scaled as the run goes on. "constant" leaves it alone. "cosine"
            and "exponential" lower it from round to round. "linear" raises it during the warm-up and then lowers it
            to zero, step by step. A function is given the number of rounds done, and returns the factor.
        schedule_rounds: The schedule's length in rounds. By default it is the `rounds` with which the run first
            starts.
        warmup: The share of all steps over which a "linear" schedule rises.
        decay: The factor by which an "exponential" schedule multiplies the rate in each round.
        clip_norm: The largest Euclidean norm of the gradient, with the client rules' terms. None does not clip.
        keep_optimizer: Whether each client keeps the state of its optimiser and scheduler between its visits. By
            default momentum and the like start empty in each visit.
        keep_statistics: Whether each client keeps BatchNorm's running statistics, instead of sharing them.
        compile: Whether to use `torch.compile`, once in each process. It compiles the loss and the augmentation of a
            built-in image model, and the children of any other module.
        lanes: The number of clients that the "graph" loop trains side by side. It changes no result. By default it
            follows from the GPU's free memory.
        stack: A number of clients to train as one batched computation, which suits small models. Results depend on it
            by rounding, and by the draws of random layers.
        count: With "run", the module's `current_epoch`, `global_step`, `max_epochs`, `estimated_stepping_batches` and
            schedulers count over all rounds. By default, or with "visit", they begin anew in each visit.
        collate_fn: A function that makes a batch from a list of items, for every data set that is not given as a
            DataLoader.
        loader_workers: The number of processes that read the training batches. With 0, the training process reads
            them. Once this is set, each batch has a seed of its own, so that the number changes no result. By default
            it is a DataLoader's own `num_workers`.
        callbacks: Callbacks of Lightning, not of flight. Each visit's Trainer gets fresh copies of them.
    """

    epochs: int | None = None
    steps: int | None = None
    batch_size: int = 128
    drop_last: bool = True
    accumulate: int = 1
    loop: str = "auto"
    schedule: str | Callable[[int], float] = "constant"
    schedule_rounds: int | None = None
    warmup: float = 0.0
    decay: float = 1.0
    clip_norm: float | None = None
    keep_optimizer: bool = False
    keep_statistics: bool = False
    compile: bool = False
    lanes: int | None = None
    stack: int | None = None
    count: str | None = None
    collate_fn: Callable[[Any], Any] | None = None
    loader_workers: int | None = None
    callbacks: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        if self.epochs is not None and self.steps is not None:
            raise SetupError(
                f"local.epochs={self.epochs} and local.steps={self.steps}: set only one of them."
            )
        for name in ("epochs", "steps", "schedule_rounds", "lanes", "stack"):
            if getattr(self, name) is not None:
                check_count(f"local.{name}", getattr(self, name))
        check_count("local.batch_size", self.batch_size)
        check_count("local.accumulate", self.accumulate)
        for name in ("epochs", "steps", "schedule_rounds", "lanes", "stack", "batch_size", "accumulate"):
            if (count := getattr(self, name)) is not None:  # torch and Lightning take no NumPy integers
                object.__setattr__(self, name, int(count))
        check_choice("local.loop", self.loop, ("auto", *LOOPS))
        if not callable(self.schedule):
            check_choice("local.schedule", self.schedule, SCHEDULES)
        check_range("local.warmup", self.warmup, 0, 0.99)
        check_range("local.decay", self.decay, 1e-6, 1)
        for name, unset, owner in (("warmup", 0, "linear"), ("decay", 1, "exponential")):
            if getattr(self, name) != unset and self.schedule != owner:
                raise SetupError(
                    f"local.{name}={getattr(self, name)} needs local.schedule={owner}. "
                    f"Choose that schedule, or set local.{name}={unset}."
                )
        if self.clip_norm is not None:
            check_positive("local.clip_norm", self.clip_norm)
            if not isinstance(self.clip_norm, int | float):
                object.__setattr__(self, "clip_norm", float(self.clip_norm))
        if (self.lanes or 1) > 1 and self.loop in ("lightning", "lean"):
            raise SetupError(
                f"local.lanes={self.lanes} needs local.loop=graph. Choose it, or unset local.lanes."
            )
        self._check_lightning_parts()
        clashes = {name: getattr(self, name) for name in ("lanes", "compile", "loader_workers", "callbacks")}
        clashes["loop=lightning"] = self.loop == "lightning"
        for other in filter(clashes.get, clashes) if self.stack else ():
            raise SetupError(
                f"local.stack={self.stack} cannot be combined with local.{other}. Leave one out."
            )

    def _check_lightning_parts(self) -> None:
        """A default becomes None however it is spelt, so that it is the same run."""
        check_choice("local.count", self.count or "visit", ("visit", "run"))
        object.__setattr__(self, "count", "run" if self.count == "run" else None)
        object.__setattr__(self, "callbacks", tuple(self.callbacks or ()) or None)
        if self.loader_workers is not None:
            check_count("local.loader_workers", self.loader_workers, least=0)
            check_range("local.loader_workers", self.loader_workers, 0, 256)
        for callback in self.callbacks or ():
            name = type(callback).__name__
            if not is_a(callback, "Callback"):
                raise SetupError(
                    f"local.callbacks holds a {name}: give instances of Lightning's Callback. "
                    "flight's own callbacks go in Federation(callbacks=...)."
                )
            if self.loop in ("lean", "graph"):
                raise SetupError(
                    f"{name} needs a Trainer, which local.loop={self.loop} lacks. Use local.loop=auto."
                )

    @property
    def schedule_ends(self) -> bool:
        """Whether the learning rate reaches zero after `schedule_rounds`, so that a run cannot go on beyond them."""
        return self.schedule in ("cosine", "linear")

    def batches_in(self, data: Any) -> int:
        """Return the number of batches in one epoch.

        Args:
            data: A client's training data.
        """
        if isinstance(data, Loaded):
            return data.batches
        full, rest = divmod(len(data), self.batch_size)
        return full + (not full or (rest > 1 and not self.drop_last))

    def planned_steps(self, data: Any) -> int:
        """Return the number of optimiser steps in one visit.

        Args:
            data: The training data of the client that is visited.
        """
        return self.steps or (self.epochs or 1) * math.ceil(self.batches_in(data) / self.accumulate)

    def lr_factor(self, done: int, length: int, within: float = 0.0) -> float:
        """Return the factor by which the schedule multiplies the module's learning rate.

        Args:
            done: The number of rounds that are complete.
            length: The schedule's length in rounds.
            within: The share of the present visit's steps that is done, from 0 to 1. Only "linear" reads it.
        """
        if callable(self.schedule):
            return float(self.schedule(done))
        if self.schedule == "cosine":
            return (1 + math.cos(math.pi * done / length)) / 2
        if self.schedule == "linear":
            progress = (done + within) / length
            return progress / self.warmup if progress < self.warmup else (1 - progress) / (1 - self.warmup)
        return self.decay**done
