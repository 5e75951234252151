"""An aggregator that forgets the buffers leaves BatchNorm with its initial statistics, and is told so."""

import warnings

import pytest

from flight import Aggregator
from flight.aggregators import FedAvg, FedDyn, RunningMean
from tests.tiny import Net, federation


class Forgetful(Aggregator):
    def aggregate(self, updates, round):
        return round.weights.step(RunningMean.of(updates).delta())


class Deliberate(Aggregator):
    def aggregate(self, updates, round):
        return round.weights.step(RunningMean.of(updates).delta(), round.weights.buffers)


def test_forgotten_buffers_get_one_warning():
    with pytest.warns(UserWarning, match=r"buffer body\.1\.running_mean, but Forgetful\.aggregate") as caught:
        result = federation(Net(norm=True), aggregator=Forgetful()).fit(rounds=2)
    assert sum("leaves all buffers" in str(each.message) for each in caught) == 1
    assert not result.model.body[1].running_mean.any()


def with_a_frozen_layer():
    model = Net()
    model.body.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("model", "aggregator"),
    [
        (Net(), Forgetful()),
        (with_a_frozen_layer(), Forgetful()),
        (Net(norm=True), Deliberate()),
        (Net(norm=True), FedAvg()),
        (Net(norm=True), FedDyn()),
    ],
)
def test_buffers_that_are_given_or_never_change_get_none(model, aggregator):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        federation(model, aggregator=aggregator).fit(rounds=2)
    assert [each for each in caught if "leaves all buffers" in str(each.message)] == []
