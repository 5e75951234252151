import pytest
import torch
from torch import nn
from torchvision import transforms as v1
from torchvision.transforms import v2

from flight import SetupError
from flight.core.seeding import seeded
from flight.core.views import augmented
from flight.data import Augment
from flight.models import BYOL, Backbone, MultiTask, Supervised

COPIES = torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0)).repeat(12, 1, 1, 1)
HALF = v2.Normalize([0.5] * 3, [0.5] * 3)


class Flips(v2.RandomVerticalFlip):
    pass


@pytest.mark.parametrize(
    "transform",
    [
        v1.RandomResizedCrop(16),
        v2.ColorJitter(0.5),
        Flips(),
        v1.Compose([v1.RandomCrop(8), v1.RandomHorizontalFlip(), HALF]),
        v2.Compose([v2.Compose([v2.RandomRotation(30)]), v2.RandomGrayscale()]),
        nn.Sequential(v1.RandomApply([v1.RandomCrop(16, 2)]), v2.RandomErasing()),
        v1.Compose([v1.ToPILImage(), v1.RandomCrop(8), v1.ToTensor()]),
    ],
)
def test_torchvision_draws_for_each_image(transform):
    with seeded(0):
        views = augmented(transform, COPIES)
    with seeded(0):
        assert torch.equal(views, torch.stack([transform(image) for image in COPIES]))
    assert len(views.unique(dim=0)) > 1


def mixed(images):
    return (images + images[torch.randperm(len(images))]) / 2


@pytest.mark.parametrize(
    "function", [Augment(), mixed, v2.Lambda(mixed), v1.Compose([Augment(), mixed, HALF])]
)
def test_a_function_of_batches_keeps_its_bits(function):
    images = torch.rand(6, 3, 8, 8)
    with seeded(0):
        views = augmented(function, images)
    with seeded(0):
        assert torch.equal(views, function(images))


def test_a_function_beside_random_transforms_still_gets_the_batch():
    sizes = []
    augmented(v2.Compose([v2.RandomCrop(8), lambda images: sizes.append(len(images)) or images]), COPIES)
    assert sizes == [12]


def test_views_of_different_sizes_are_refused():
    with seeded(0), pytest.raises(SetupError, match="different sizes"):
        augmented(v2.RandomResize(8, 30), COPIES)


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
@pytest.mark.parametrize(("kind", "arguments"), [(BYOL, ()), (Supervised, (3,)), (MultiTask, (3,))])
def test_every_model_does_so_and_keeps_what_it_was_given(kind, arguments):
    crop, backbone, seen = v2.RandomResizedCrop(16), Backbone(widths=[4]), []
    model = kind(backbone, *arguments, augment=crop)
    backbone.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0].unique(dim=0))))
    model.training_step((COPIES, torch.zeros(12, dtype=torch.long)), 0)
    assert min(seen) > 6
    assert model.augment is crop
