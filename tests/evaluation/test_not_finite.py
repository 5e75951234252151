"""Outputs that are no numbers get no accuracy, on any path."""

import math

import pytest
import torch
from torch.utils.data import TensorDataset

from flight import RunError
from flight.evaluation.knn import knn_accuracy
from flight.evaluation.linear import linear_predict
from flight.functional import knn_predict
from flight.models import Backbone, MultiTask
from tests.tiny import Net, federation, pictures, points


class Stepping(Net):
    def test_step(self, batch):
        self.log("acc", (self(batch[0]).argmax(dim=1) == batch[1]).float().mean())


class ByLayers(Net):
    def test_step(self, batch, batch_idx):
        self.log("acc", (self.head(self.body(batch[0])).argmax(dim=1) == batch[1]).float().mean())


@pytest.mark.parametrize(
    ("kind", "key"), [(Net, "test/top1"), (Stepping, "test/acc"), (ByLayers, "test/acc")]
)
@pytest.mark.parametrize(
    ("bias", "scored"),
    [
        ([0, math.nan, 0], False),
        ([math.inf, 0, 0], False),
        ([-math.inf] * 3, False),
        ([-math.inf, 0, 0], True),
    ],
)
def test_only_a_mask_among_the_logits_leaves_an_accuracy(kind, key, bias, scored):
    model = kind()
    model.head.bias.data = torch.tensor(bias)
    assert federation(model, test_data=points(40, 9)).fit(0).metrics[key].notna()[0] == scored


@pytest.mark.parametrize("broken", range(3))
def test_one_client_without_a_score_leaves_no_mean_and_no_worst(broken):
    held = [points(8, 5 + client) for client in range(3)]
    held[broken].tensors[0][3] = math.nan
    row = federation(validation_data=held).fit(0).metrics.iloc[0]
    assert row[["val/top1", "val/top1_worst", "val/top1_std"]].isna().all()


def test_a_multitask_head_has_no_accuracy_without_numbers():
    model, logged = MultiTask(Backbone("mlp", channels=1, size=8, widths=[4]), 3), {}
    model.log = logged.__setitem__
    images, labels = pictures(6).tensors
    model.on_test_epoch_start()
    model.test_step((images * math.nan, labels), 0)
    model.on_test_epoch_end()
    assert math.isnan(logged["top1"])


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_features_without_a_finite_length_have_no_neighbours(value):
    bank, labels = TensorDataset(torch.eye(3), torch.arange(3)).tensors
    queries = torch.full((3, 3), value)
    assert math.isnan(knn_accuracy(queries, labels, bank, labels, 1, 0.1))
    with pytest.raises(RunError, match="not finite"):
        knn_predict(queries, bank, labels, 1, 0.1)


def test_the_probe_has_no_answer_for_such_features():
    with pytest.raises(RunError, match="not finite"):
        linear_predict(torch.eye(3), torch.eye(3) * math.nan, torch.arange(3), epochs=1, min_steps=0)
