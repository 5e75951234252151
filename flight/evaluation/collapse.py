"""Shows, without labels, whether an encoder still tells its inputs apart."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from flight.core import Callback, ClientRule, Round, Run, Visit
from flight.core.batches import fetcher, inputs_and_labels, transferred
from flight.core.contracts import Projects, offers
from flight.core.loaders import batch_size_of
from flight.errors import check_count
from flight.evaluation.features import BATCH, check_encodes, effective_rank, reading, spread

LEAST_SPREAD = 0.02
LEAST_RANK = 1.5
_MOST_SETS = 32


class CollapseMonitor(Callback):
    """A callback that warns if an encoder has collapsed, so that it gives nearly the same output for every input.

    It needs no labels. At each evaluation it logs the spread and the effective rank of what the module's `encode`
    returns, as `features/...`, and of what its `project` returns, as `projection/...`. A Federation adds one by
    itself for a self-supervised module.

    Args:
        datasets: The data sets to measure on, such as the clients' training data. Of more than 32, an evenly spaced
            choice is used.
        examples: About how many examples to measure on, which are evenly spaced in those sets.
    """

    def __init__(self, datasets: Sequence[Any], examples: int = 512) -> None:
        check_count("examples", examples, least=2)
        self._probe = _Probe(list(datasets)[:: math.ceil(len(datasets) / _MOST_SETS)], examples)

    def rules(self) -> list[ClientRule]:
        return [self._probe]

    def setup(self, run: Run) -> None:
        check_encodes(run.plan.model)
        self._collapsed: set[str] = set()

    def on_evaluate(self, round: Round) -> None:
        plan = round.run.plan
        if plan.personal:
            round.log_clients(dict(round.query(self._probe, range(plan.clients))))
        else:
            (measures,) = round.share_out(self._probe, [None])
            for name, value in measures.items():
                round.log(name, value)
        if round.number:  # an untrained network's features may well lie close together
            self._warn(round)

    def _warn(self, round: Round) -> None:
        for kind in ("features", "projection"):
            width, rank = round.row.get(f"{kind}/spread"), round.row.get(f"{kind}/effective_rank")
            if width is None or rank is None or (width >= LEAST_SPREAD and rank >= LEAST_RANK):
                self._collapsed.discard(kind)
            elif kind not in self._collapsed:
                self._collapsed.add(kind)
                warnings.warn(
                    f"Collapse in round {round.number}: {kind}/spread is {width:.4f} and {kind}/effective_rank is "
                    f"{rank:.2f}. The encoder gives nearly the same output for every input, whatever the loss says.",
                    stacklevel=2,
                )


class _Probe(ClientRule):
    def __init__(self, datasets: list[Any], examples: int) -> None:
        self.datasets, self.each = datasets, math.ceil(examples / len(datasets))

    def on_query(self, model: Any, visit: Visit) -> dict[str, float]:
        parts = []
        for data in self.datasets:
            count = min(len(data), self.each)
            for rows in (torch.arange(count) * len(data) // count).split(batch_size_of(data, BATCH)):
                with reading(data, model):
                    inputs, _ = inputs_and_labels(transferred(model, fetcher(data)(rows), visit.device))
                parts.append(model.encode(inputs[0] if isinstance(inputs, list | tuple) else inputs))
        outputs = {"features": torch.cat(parts)}
        if offers(model, Projects):
            outputs["projection"] = model.project(outputs["features"])
        measures = (spread, effective_rank)
        return {
            f"{kind}/{f.__name__}": f(values.flatten(1)) for kind, values in outputs.items() for f in measures
        }
