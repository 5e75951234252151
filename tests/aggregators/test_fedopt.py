import math

import pytest
import torch

from flight import Aggregator, Sampler, SetupError
from flight.aggregators import FedAdam, FedAvg, FedAvgM, RunningMean
from tests.scripted import Tolerate, close, scripted, sending, vector

DELTAS = torch.randn(5, 2, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def run(aggregator):
    def play(round, client):
        return {"delta": DELTAS[round - 1, client], "variance": 4 * client, "counter": round + client}

    return scripted(play, [10, 30], [0.0] * 3, rounds=5, aggregator=aggregator).model


def test_fedavgm_is_torchs_sgd_with_momentum_on_the_negative_mean_delta():
    w = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.SGD([w], lr=0.7, momentum=0.8)
    for deltas in DELTAS:
        w.grad = -vector([0.25, 0.75]) @ deltas
        optimizer.step()
    close(run(FedAvgM(lr=0.7, momentum=0.8)).w, w)


def test_fedavgm_without_momentum_is_fedavg():
    assert torch.equal(run(FedAvgM(momentum=0)).w, run(FedAvg()).w)


def test_two_steps_of_fedadam_by_hand():
    first = 0.5 * 1.0 / (math.sqrt(0.75 * 9 + 0.25 * 4) + 3)
    second = 0.5 * 1.5 / (math.sqrt(0.75 * 7.75 + 0.25 * 4) + 3)
    result = sending([[2.0, 0.0]], rounds=2, aggregator=FedAdam(lr=0.5, beta1=0.5, beta2=0.75, tau=3))
    close(result.model.w, [first + second, 0.0])


@pytest.mark.parametrize("kind", [FedAvg, FedAvgM, FedAdam])
def test_buffers_get_the_plain_weighted_mean(kind):
    model = run(kind())
    assert (model.variance.item(), model.counter.item()) == (3, 6)


@pytest.mark.parametrize("kind", [FedAvgM, FedAdam])
def test_a_round_without_updates_is_as_if_it_had_not_been(kind):
    def play(round, client):
        return {"delta": [math.nan if round == 2 else 1.0]}

    gapped = scripted(play, 1, [0.0], rounds=3, aggregator=kind(), callbacks=[Tolerate()])
    assert torch.equal(gapped.model.w, sending([[1.0]], rounds=2, aggregator=kind()).model.w)


@pytest.mark.parametrize(("kind", "name", "value"), [(FedAvgM, "momentum", 1), (FedAdam, "tau", 0)])
def test_wrong_settings_are_refused_by_name(kind, name, value):
    with pytest.raises(SetupError, match=f"aggregator.{name}={value}"):
        kind(**{name: value})


class Unguarded(Aggregator):
    """A user's aggregator, which does not ask whether the updates weigh anything."""

    def aggregate(self, updates, round):
        mean = RunningMean.of(updates)
        return round.weights.step(mean.delta(), mean.buffers())


@pytest.mark.parametrize("kind", [FedAvg, FedAvgM, FedAdam, Unguarded])
def test_updates_that_weigh_nothing_change_nothing(kind):
    class SecondIsIgnored(Sampler):
        def sample(self, round):
            return {0: 1.0, 1: 0.0}

    def play(round, client):
        return {"delta": [math.nan if (round, client) == (2, 0) else 1.0], "variance": 3 * round}

    options = {"sampler": SecondIsIgnored(), "non_finite": "exclude"}
    one, two = (scripted(play, [4, 4], [0.0], rounds=n, aggregator=kind(), **options).model for n in (1, 2))
    assert (two.w.item(), two.variance.item()) == (one.w.item(), 3)
