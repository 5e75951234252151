"""The monitors that follow from the data given to a Federation."""

from collections.abc import Mapping, Sequence
from typing import Any

from flight.core import Callback
from flight.core.contracts import Encodes, offers, traits
from flight.errors import SetupError
from flight.evaluation.collapse import CollapseMonitor
from flight.evaluation.knn_monitor import KNNMonitor, knn_sets, voting_of
from flight.evaluation.leaks import LeakCheck
from flight.evaluation.score_monitor import ScoreMonitor


def default_monitors(
    model: Any, data: Sequence[Any], scored: Mapping[str, Sequence[Any]], given: Sequence[Callback]
) -> list[Callback]:
    monitors: list[Callback] = []
    if "knn_data" in scored:
        if any(isinstance(callback, KNNMonitor) for callback in given):
            raise SetupError("knn_data and a KNNMonitor would both log knn/top1: give one of them.")
        monitors.append(KNNMonitor(*scored["knn_data"]))
    is_encoder = "knn_data" in scored or (offers(model, Encodes) and not traits(model).uses_labels)
    if is_encoder and not any(isinstance(callback, CollapseMonitor) for callback in given):
        monitors.append(CollapseMonitor(scored["knn_data"][1:] if "knn_data" in scored else data))
    by_prefix = {}
    for name, prefix in (("test_data", "test"), ("client_test_data", "test"), ("validation_data", "val")):
        if name in scored:
            by_prefix[prefix] = scored[name]
            monitors.append(ScoreMonitor(prefix, scored[name], name == "test_data", voting_of(given)))
    if knn := knn_sets([*monitors, *given]):
        by_prefix["knn"] = [knn["queries"]]
    return [*monitors, LeakCheck(data, by_prefix, knn and knn["bank"])]
