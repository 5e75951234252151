import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from flight.data import ImageSet
from flight.errors import SetupError

PIXELS = np.random.default_rng(0).integers(256, size=(10, 3, 4, 4), dtype=np.uint8)
IMAGES = ImageSet(PIXELS, range(10))


def test_batches_and_items_of_nested_subsets_agree():
    part = pickle.loads(pickle.dumps(IMAGES.subset([9, 2, 5, 7]).subset([2, 0])))
    for images, labels in (part.get_batch(torch.arange(2)), default_collate([part[0], part[1]])):
        assert torch.equal(images, torch.from_numpy(PIXELS[[5, 9]]) / 255)
        assert labels.tolist() == [5, 9]


def test_statistics_equal_numpys():
    mean, deviation = IMAGES.subset([1, 4]).statistics()
    assert mean == pytest.approx((PIXELS[[1, 4]] / 255).mean(axis=(0, 2, 3)))
    assert deviation == pytest.approx((PIXELS[[1, 4]] / 255).std(axis=(0, 2, 3)))


def test_the_fingerprint_follows_pixels_labels_and_rows():
    others = [ImageSet(~PIXELS, range(10)), ImageSet(PIXELS), ImageSet(PIXELS, range(10), [0] * 10)]
    assert IMAGES.fingerprint() == ImageSet(PIXELS.copy(), range(10)).fingerprint()
    assert IMAGES.fingerprint() not in [other.fingerprint() for other in others]


def test_pixels_move_to_a_device_only_if_they_fit(monkeypatch):
    assert ImageSet(PIXELS).to("meta").subset([1]).get_batch(torch.tensor([0]))[0].is_meta
    monkeypatch.setattr("flight.data.pixels.UNMEASURED_DEVICE_BYTES", 100)
    assert ImageSet(PIXELS).to("meta").device.type == "cpu"


@pytest.mark.parametrize("arguments", [(PIXELS / 255,), (PIXELS, [0]), (PIXELS, [0.5] * 10)])
def test_wrong_pixels_or_labels_are_refused(arguments):
    with pytest.raises(SetupError, match="give"):
        ImageSet(*arguments)
