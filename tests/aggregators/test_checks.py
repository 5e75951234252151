import pytest
import torch
from torch.utils.data import TensorDataset

from flight import Federation, LocalTraining, SetupError
from flight.aggregators import Bulyan, FedAdam, FedAvg, FedAvgM, MultiKrum
from flight.faults import SignFlip
from flight.models import BYOL, Backbone
from flight.rules import BYOLUpdate


def fit(stop_gradient, **options):
    backbone = Backbone("cnn", channels=1, size=4, widths=[4])
    model = BYOL(backbone, augment=torch.rand_like, hidden=4, out=4, stop_gradient=stop_gradient)
    data = [TensorDataset(torch.rand(4, 1, 4, 4), torch.zeros(4))] * 7
    rules, local = [BYOLUpdate(aggregate_encoder="target")], LocalTraining(steps=1, loop="lean")
    return Federation(model, data, rules=rules, local=local, progress=False, **options).fit(rounds=1)


@pytest.mark.parametrize("kind", [Bulyan, MultiKrum, FedAvgM, FedAdam, SignFlip])
def test_what_acts_on_deltas_refuses_an_aggregated_encoder_that_has_none(kind):
    options = {"callbacks": [kind()]} if kind is SignFlip else {"aggregator": kind()}
    with pytest.raises(SetupError, match="aggregate_encoder=online"):
        fit(True, **options)
    fit(False, **options)


def test_a_following_encoder_can_still_be_averaged():
    fit(True, aggregator=FedAvg())
