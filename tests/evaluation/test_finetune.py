from copy import deepcopy

import pytest
import torch

from flight.core.seeding import seeded
from flight.data import load_images
from flight.evaluation.finetune import classify, finetune
from flight.models.backbones import Backbone


@pytest.fixture(scope="module")
def data():
    return load_images("digits", limit=65, size=8)


@pytest.fixture
def backbone():
    with seeded(0):
        return Backbone("cnn", channels=1, size=8, widths=(16, 32)).requires_grad_(False).eval()


def changed(before, after):
    return {
        name
        for name, value in before.state_dict().items()
        if not torch.equal(value, after.state_dict()[name])
    }


def test_the_whole_backbone_trains_in_every_epoch_and_the_original_stays(data, backbone):
    original = deepcopy(backbone)
    model = finetune(backbone, data.train, epochs=25, batch_size=32, lr=0.02)  # 65 leaves a batch of one
    assert changed(backbone, model[0]) == set(backbone.state_dict())
    assert model[0].net[1].num_batches_tracked == 50
    assert not changed(original, backbone)
    assert (classify(model, data.test) == data.test.labels).float().mean() > 0.6


def test_a_frozen_backbone_keeps_its_weights_and_statistics(data, backbone):
    model = finetune(backbone, data.train, epochs=3, head="mlp", frozen=True)
    assert not changed(backbone, model[0])
    assert model[1][1].num_batches_tracked == 3


def test_only_the_seed_decides_the_result(data, backbone):
    state = torch.get_rng_state()
    first, again, other = (finetune(backbone, data.train, epochs=2, seed=seed) for seed in (0, 0, 1))
    assert not changed(first, again)
    assert changed(first, other)
    assert torch.equal(state, torch.get_rng_state())
