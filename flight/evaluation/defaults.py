"""The monitors that follow from the data given to a Federation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from flight.core import Callback, Round, Run
from flight.core.contracts import Encodes, offers, traits
from flight.errors import SetupError
from flight.evaluation.collapse import CollapseMonitor
from flight.evaluation.confusion import Confusions
from flight.evaluation.knn_monitor import KNNMonitor, knn_sets, voting_of
from flight.evaluation.leaks import LeakCheck
from flight.evaluation.score_monitor import CommonScores, OwnScores, Probe
from flight.evaluation.scoring import Scorer
from flight.evaluation.sets import Sets
from flight.evaluation.unseen import Unseen, UnseenScores


@dataclass
class ScoredData:
    """A Federation's checked arguments of these names."""

    test_data: Sets | None = None
    client_test_data: list[Any] | None = None
    validation_data: list[Any] | None = None
    knn_data: list[Any] | None = None
    unseen_data: list[Unseen] | None = None
    client_names: list[str] | None = None
    class_names: list[str] | None = None

    def by_kind(self) -> dict[str, list[Any]]:
        """The data sets, as a run's identity has them."""
        test, unseen = self.test_data, self.unseen_data or ()
        kinds = {
            "test_data": None if test is None else test.parts,
            "test_data by site": None if test is None else list(test.sites.values()),
            "client_test_data": self.client_test_data,
            "validation_data": self.validation_data,
            "knn_data": self.knn_data,
            "unseen_data": [data for _, *pair in unseen for data in pair if data is not None],
        }
        return {kind: sets for kind, sets in kinds.items() if sets}


def default_monitors(
    model: Any, data: Sequence[Any], scored: ScoredData, given: Sequence[Callback]
) -> list[Callback]:
    named = {key: names for key in ("client_names", "class_names") if (names := getattr(scored, key))}
    monitors: list[Callback] = [_Names(named)] if named else []
    if scored.knn_data:
        if any(isinstance(callback, KNNMonitor) for callback in given):
            raise SetupError("knn_data and a KNNMonitor would both log knn/top1: give one of them.")
        monitors.append(KNNMonitor(*scored.knn_data))
    is_encoder = scored.knn_data or (offers(model, Encodes) and not traits(model).uses_labels)
    if is_encoder and not any(isinstance(callback, CollapseMonitor) for callback in given):
        monitors.append(CollapseMonitor(scored.knn_data[1:] if scored.knn_data else data))
    knn, voting = knn_sets([*monitors, *given]), voting_of(given)
    bank, names, confusions = knn and knn["bank"], scored.client_names or (), Confusions(scored.class_names)
    by_prefix = {}
    if scored.test_data is not None:
        by_prefix["test"] = scored.test_data.parts
        monitors.append(
            CommonScores(Probe(Scorer("test", voting, bank), [scored.test_data], names), confusions)
        )
    for prefix, own, voters in (
        ("test", scored.client_test_data, bank),
        ("val", scored.validation_data, None),
    ):
        if own:
            by_prefix[prefix] = own
            probe = Probe(Scorer(prefix, voting, voters), [Sets([each]) for each in own], names)
            monitors.append(OwnScores(probe, confusions))
    if scored.unseen_data:
        by_prefix["unseen"] = [tested for *_, tested in scored.unseen_data]
        monitors.append(UnseenScores(Scorer("unseen", voting, bank), scored.unseen_data, confusions))
    if by_prefix:
        monitors.append(confusions)
    if knn:
        by_prefix["knn"] = [knn["queries"]]
    return [*monitors, LeakCheck(data, by_prefix, bank)]


class _Names(Callback):
    """Puts the clients' and the classes' names in the summary, for W&B, the analysis and `predict`.

    It also logs each named client's training loss as its site's.
    """

    def __init__(self, names: dict[str, list[str]]) -> None:
        self._names = names

    def on_fit_start(self, run: Run) -> None:
        run.summary.update(self._names)

    def on_round_end(self, round: Round) -> None:
        names = self._names.get("client_names")
        for client in round.accepted if names else ():
            if (key := f"client/{client}/train/loss") in round.row:
                round.log(f"site/{names[client]}/train/loss", round.row[key])  # type: ignore[index]
