from copy import deepcopy

import pytest
import torch
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import flight
from flight import SetupError
from flight.data import ImageSet
from flight.models import Backbone, Supervised
from flight.rules import FineTune
from tests.tiny import federation, images, stored

LABELS = [[0] * 9 + [1] * 2 + [2], [2] * 10 + [0] * 2]


def skewed(size, seed):
    return images(size, seed).relabelled(LABELS[seed])


def as_tensors(size, seed):
    return TensorDataset(*skewed(size, seed).get_batch(torch.arange(size)))


def classifier():
    torch.manual_seed(0)
    return Supervised(Backbone("mlp", channels=1, size=8, widths=[4]), 3, class_weights="balanced")


def stepped(model, data: ImageSet, steps):
    model, (inputs, labels) = deepcopy(model).train(), data.get_batch(torch.arange(len(data)))
    present, weights, optimizer = labels.unique(), torch.zeros(3), model.configure_optimizers()
    found = compute_class_weight("balanced", classes=present.numpy(), y=labels.numpy())
    weights[present] = torch.tensor(found).float()
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels, weights).backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("make", [skewed, as_tensors])
@pytest.mark.parametrize(
    "local",
    [{"loop": "lightning"}, {"loop": "auto"}, {"loop": "graph"}, {"stack": 2}, {"stack": 2, "loop": "graph"}],
)
def test_each_client_weighs_its_classes_as_scikit_learn_does(local, make, tmp_path):
    local = {"batch_size": 12, "epochs": 4, **local}
    trained = federation(classifier(), [12, 12], make, local, output=tmp_path).fit(1).model
    first, second = (stepped(classifier(), skewed(12, client), 4).head.weight for client in range(2))
    torch.testing.assert_close(trained.head.weight, (first + second) / 2)
    assert not stored(tmp_path)["clients"]


def test_fine_tuning_is_weighted_too_and_weights_alone_adapt_nobody():
    tested, options = images(30, 5), {"make": skewed, "sizes": [12, 12], "local": {"batch_size": 12}}
    result = federation(
        classifier(), rules=[FineTune(3)], unseen_data=[(skewed(12, 1), tested)], **options
    ).fit(0)
    tuned, (inputs, labels) = (
        stepped(classifier(), skewed(12, 1), 3).eval(),
        tested.get_batch(torch.arange(30)),
    )
    torch.testing.assert_close(result.client_model(1).head.weight, tuned.head.weight)
    assert result.metrics["unseen/loss"][0] == pytest.approx(F.cross_entropy(tuned(inputs), labels).item())
    assert "unseen/top1" in federation(classifier(), unseen_data=[(None, tested)], **options).fit(0).metrics


def test_the_setting_reaches_the_model_and_a_misspelt_one_is_refused():
    words = ["data=digits", "model=supervised", "backbone=mlp", "clients=2", "rounds=1"]
    assert flight.build([*words, "model.class_weights=balanced"]).clients.model.class_weights == "balanced"
    with pytest.raises(SetupError, match="Did you mean balanced"):
        flight.build([*words, "model.class_weights=balance"]).federation.check(1)
