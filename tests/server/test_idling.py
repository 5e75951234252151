"""A round that changes no weight is announced and counted."""

import warnings

import pytest
import torch

from flight import Aggregator, Callback
from flight.aggregators import FedAvgM, Local
from tests.tiny import CrashError, Net, federation, points, summary_of


class PrivateHead(Net):
    private_modules = ("head",)


class OnlyHeadLearns(PrivateHead):
    def configure_optimizers(self):
        return torch.optim.SGD(self.head.parameters(), lr=0.1)


class SharesNothing(Net):
    shared_modules = ()


class Detached(Net):
    def training_step(self, batch, batch_idx):
        return 0 * super().training_step(batch, batch_idx)


class Skips(Aggregator):
    def aggregate(self, updates, round):
        return None


class MeanOfModels(Aggregator):
    """Rounds even when no client has moved."""

    def aggregate(self, updates, round):
        mean = sum((round.weights.flat + update.delta) * update.weight for update in updates)
        return round.weights.step(mean - round.weights.flat)


class KeepsEach(Aggregator):
    per_client = True

    def __init__(self, rate=1.0):
        self.rate = rate

    def weights_for(self, client, run):
        return run.store.get(client, "kept") or run.weights.step(torch.zeros_like(run.weights.flat))

    def aggregate(self, updates, round):
        for update in updates:
            sent = self.weights_for(update.client, round.run)
            round.run.store.put(update.client, "kept", sent.step(self.rate * update.delta))


class CrashAfterTraining(Callback):
    def on_round_end(self, round):
        if round.number == 4:
            raise CrashError


def not_finite(size, seed):
    data = points(size, seed)
    data.tensors[0].fill_(torch.nan)
    return data


def idleness(folder):
    return summary_of(folder)["idle_rounds"], summary_of(folder)["trained"]


def said(make, rounds):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make.fit(rounds)
    return [str(each.message) for each in caught if "changed no weight" in str(each.message)]


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"make": not_finite, "non_finite": "exclude"}, "NaN"),
        ({"aggregator": Skips()}, "Skips skipped"),
        ({"aggregator": KeepsEach(0.0), "clients_per_round": 2}, "step of zero"),
        ({"model": Net(norm=True), "local": {"schedule": lambda done: 0}}, "learning rate was zero"),
        ({"model": Detached(), "aggregator": MeanOfModels()}, "use `self`"),
        ({"model": Detached(), "aggregator": KeepsEach()}, "exactly zero"),
        ({"model": Detached(norm=True), "aggregator": Local()}, "exactly zero"),
        ({"model": lambda client: SharesNothing(lr=0.0, norm=bool(client))}, "exactly zero"),
    ],
)
def test_a_run_that_never_trains_says_why_once(parts, cause, tmp_path):
    (message,) = said(federation(output=tmp_path, **parts), 3)
    assert message.startswith("Round 1 ")
    assert cause in message
    assert idleness(tmp_path) == (3, False)


@pytest.mark.parametrize(
    "parts",
    [
        {},
        {"model": SharesNothing()},
        {"model": OnlyHeadLearns()},
        {"model": PrivateHead()},
        {"aggregator": Local(), "cache_mb": 0},
        {"aggregator": KeepsEach()},
    ],
)
def test_idle_rounds_are_counted_once_through_restarts(parts, tmp_path):
    def run(*callbacks):
        local = {"schedule": lambda done: done % 2 == 0}
        return federation(output=tmp_path, local=local, callbacks=callbacks, **parts)

    assert said(run(), 0) == said(run(), 1) == []
    assert idleness(tmp_path) == (0, True)
    with pytest.raises(CrashError):
        said(run(CrashAfterTraining()), 5)
    assert idleness(tmp_path) == (1, True)
    assert len(said(run(), 6)) == 1
    assert idleness(tmp_path) == (3, True)


def test_a_round_in_which_only_the_servers_momentum_moves_is_not_idle():
    assert said(federation(aggregator=FedAvgM(), local={"schedule": lambda done: done == 0}), 3) == []
