import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Dataset, Subset
from torchvision import datasets, transforms

from flight.data.overlap import places

PIXELS = np.random.default_rng(0).integers(255, size=(2, 6, 4, 4), dtype=np.uint8)


def folder(root, pixels, transform):
    (root / "class").mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(root / "class" / f"{index}.png")
    return datasets.ImageFolder(root, transform)


def mnist(root, pixels, transform):
    data = object.__new__(datasets.MNIST)
    vars(data).update(data=torch.tensor(pixels), targets=[0] * 6, transform=transform, target_transform=None)
    return data


class Split(Dataset):
    def __init__(self, dataset, idxs):
        self.dataset, self.idxs = dataset, idxs

    def __len__(self):
        return len(self.idxs)

    def __getitem__(self, row):
        return self.dataset[self.idxs[row]]


@pytest.mark.parametrize("part", [Subset, Split])
@pytest.mark.parametrize("opened", [folder, mnist])
def test_a_set_that_is_opened_twice_holds_the_same_examples_whatever_its_transforms(opened, part, tmp_path):
    train = part(opened(tmp_path / "a", PIXELS[0], transforms.RandomCrop(2)), [5, 0, 1])
    test = Subset(opened(tmp_path / "a", PIXELS[0], transforms.CenterCrop(2)), [1, 2, 5])
    trained, tested, other = places([train], [test], [opened(tmp_path / "b", PIXELS[1], None)])
    assert np.isin(tested, trained).tolist() == [True, False, True]
    assert not np.isin(other, trained).any()


def test_a_wrapper_that_reorders_a_whole_set_is_followed_through_its_indices():
    whole = mnist(None, PIXELS[0], None)
    plain, turned = places([whole], [Split(whole, np.arange(6)[::-1])])
    assert turned.tolist() == plain[::-1].tolist()
