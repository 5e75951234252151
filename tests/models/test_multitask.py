import pytest
import torch
from torch import nn
from torch.nn import functional as F

from flight.errors import SetupError
from flight.models import Backbone, MultiTask


class Flat(nn.Flatten):
    width = 4


def test_under_one_seed_only_the_head_depends_on_the_number_of_classes():
    models = []
    for classes in (2, 7):
        torch.manual_seed(0)
        models.append(MultiTask(Backbone("cnn", channels=1, size=8), classes).state_dict())
    differing = [name for name, value in models[0].items() if not torch.equal(value, models[1][name])]
    assert differing == ["head.weight", "head.bias"]


def test_rotation_labels_are_the_quarter_turns():
    model = MultiTask(Flat(), 2)
    model.objective, model.log = "rotation", lambda *_, **__: None
    # A dot at the top left moves anticlockwise: to pixels 0, 2, 3 and 1.
    model.projectors["rotation"].load_state_dict(
        {"weight": 50 * torch.eye(4)[[0, 2, 3, 1]], "bias": torch.zeros(4)}
    )
    dots = torch.tensor([[[[1.0, 0], [0, 0]]]]).repeat(3, 1, 1, 1)
    assert model.training_step((dots, None), 0) < 1e-6


def test_views_need_an_augmentation():
    model = MultiTask(Flat(), 2)
    model.objective = "simclr"
    with pytest.raises(SetupError, match="two views"):
        model.training_step((torch.rand(2, 1, 2, 2), None), 0)


@pytest.mark.parametrize(("label_sets", "top1"), [(None, 50), ([[0, 1], [1, 2, 3]], (100 + 200 / 3) / 2)])
def test_a_pooled_model_is_scored_on_each_label_set_alone(label_sets, top1):
    model, logged = MultiTask(Flat(), 4, label_sets=label_sets), {}
    model.head, model.log = nn.Identity(), logged.__setitem__
    logits, labels = torch.tensor([[1.0, 0, 2, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 1, 0]]), torch.arange(4)
    model.on_test_epoch_start()
    for rows in (slice(3), slice(3, 4)):
        model.test_step((logits[rows], labels[rows]), 0)
    model.on_test_epoch_end()
    assert logged["top1"] == pytest.approx(top1)
    if label_sets is None:
        assert logged["loss"] == pytest.approx(F.cross_entropy(logits, labels).item())


def scored(model, labels):
    logged = {}
    model.head, model.log = nn.Identity(), logged.__setitem__
    model.on_test_epoch_start()
    model.test_step((torch.eye(4)[: len(labels), : model.classes], torch.tensor(labels)), 0)
    model.on_test_epoch_end()
    return logged


@pytest.mark.parametrize("label", [2, -1])
def test_a_label_beyond_the_head_is_refused_and_not_left_out_of_the_score(label):
    with pytest.raises(SetupError, match=f"label {label}, and this head has 2"):
        scored(MultiTask(Flat(), 2), [0, 1, label])


def test_a_label_set_without_images_does_not_spoil_the_mean():
    assert scored(MultiTask(Flat(), 4, label_sets=[[0, 1], [2, 3]]), [0, 1])["top1"] == 100


def test_rotation_needs_square_images():
    model = MultiTask(Flat(), 2)
    model.objective = "rotation"
    with pytest.raises(SetupError, match="square"):
        model.training_step((torch.rand(2, 1, 1, 4), None), 0)
