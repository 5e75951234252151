"""Collects what a module passes to `self.log`, without waiting for the device until the end."""

import warnings
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flight.errors import SetupError

_REDUCERS: dict[str, Callable[[list[float]], float]] = {"sum": sum, "max": max, "min": min}


class Spellings(dict[str, str]):
    """For each key, the name under which a module logged it."""

    def note(self, key: str, name: str) -> str:
        if (first := self.setdefault(key, name)) != name:
            _warn_of_merged(*sorted((first, name)))
        return key


@cache  # or each visit would repeat it
def _warn_of_merged(first: str, second: str) -> None:
    warnings.warn(
        f"The module logs both {first!r} and {second!r}. flight puts its own prefix in place of theirs, so the two "
        "end up in one number. Rename one of them.",
        stacklevel=1,
    )


class Recorder:
    """Reduces logged values to one number per name: by default their mean, weighted by batch size."""

    def __init__(self, prefix: str = "train") -> None:
        self.prefix = prefix
        self.batch_size = 1
        self.spellings = Spellings()
        self._values: dict[str, list[tuple[Tensor | float, int]]] = {}
        self._reducers: dict[str, str] = {}
        self._metrics: dict[str, Any] = {}
        self._held: dict[str, Any] | None = None  # their values, while an epoch is ending

    def add(self, name: str, value: Tensor | float, weight: int = 1) -> None:
        if isinstance(value, Tensor):  # the copy guards against a tensor that is later changed in place
            value = value.item() if value.is_cpu else value.detach().clone()
        self._values.setdefault(name, []).append((value, weight))

    def has(self, name: str) -> bool:
        return name in self._values

    def log(self, name: str, value: Any, *_: Any, **options: Any) -> None:
        """Stands in for `LightningModule.log`. Nothing is synchronised: each client is on its own."""
        name = self.spellings.note(_prefixed(self.prefix, name), name)
        if isinstance(value, nn.Module):  # a torchmetrics Metric, computed when the epoch ends
            self._metrics[name] = value
            if self._held is not None:
                self._held[name] = self._metrics[name].compute()
            return
        if "reduce_fx" in options:
            reducer = getattr(options["reduce_fx"], "__name__", options["reduce_fx"])
            if reducer != "mean" and reducer not in _REDUCERS:
                raise SetupError(f"self.log({name!r}, reduce_fx={reducer}): use mean, sum, max or min.")
            self._reducers[name] = reducer
        self.add(name, value, options.get("batch_size") or self.batch_size)

    def extend(self, tape: "Tape", values: Iterable[Any]) -> None:
        """Take a step's entries, with these values."""
        self._reducers.update(tape._reducers)
        for entry, value in zip(tape.entries, values, strict=True):
            self.add(entry.name, value, entry.weight)

    def hold_metrics(self) -> None:
        """Call it before the module's `on_train_epoch_end`, which may reset them."""
        self._held = {name: metric.compute() for name, metric in self._metrics.items()}

    def end_epoch(self) -> None:
        held, self._held = self._held or {}, None
        for name, metric in self._metrics.items():
            was_reset = name in held and not getattr(metric, "update_called", True)
            self.add(name, held[name] if was_reset else metric.compute())
        for metric in self._metrics.values():
            metric.reset()
        self._metrics.clear()

    def results(self) -> dict[str, float]:
        results = {}
        for name, entries in self._values.items():
            values, weights = _numbers([value for value, _ in entries]), [weight for _, weight in entries]
            if (reducer := self._reducers.get(name, "mean")) != "mean":
                results[name] = _REDUCERS[reducer](values)
            elif min(values) == max(values) and all(value == value for value in values):
                results[name] = values[0]  # a constant stays exactly itself
            else:
                results[name] = sum(v * w for v, w in zip(values, weights, strict=True)) / sum(weights)
        return results


class Entry(NamedTuple):
    name: str
    value: Any
    weight: int


class Tape(Recorder):
    """Keeps what one step logs as it is, to be added to a Recorder once the step has been traced or replayed."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Entry] = []

    def add(self, name: str, value: Tensor | float, weight: int = 1) -> None:
        self.entries.append(
            Entry(name, value.detach().clone() if isinstance(value, Tensor) else value, weight)
        )

    def has(self, name: str) -> bool:
        return any(entry.name == name for entry in self.entries)

    def log(self, name: str, value: Any, *args: Any, **options: Any) -> None:
        if isinstance(value, nn.Module):
            raise SetupError(
                f"It logs the metric object {name}, which keeps its own sums. Log a number instead."
            )
        super().log(name, value, *args, **options)


@lru_cache(maxsize=1024)
def _prefixed(prefix: str, name: str) -> str:
    return f"{prefix}/{name.removeprefix(f'{prefix}/').removeprefix(f'{prefix}_')}"


def _numbers(values: list[Any]) -> list[float]:
    if all(isinstance(value, Tensor) and value.is_cuda for value in values):
        alike = len({(value.dtype, value.shape) for value in values}) == 1
        column = torch.stack(values if alike else [value.reshape(()).double() for value in values])
        return column.flatten().double().tolist()  # one wait, not many
    return [float(value) for value in values]
