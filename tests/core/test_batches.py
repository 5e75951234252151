import pickle

import cloudpickle
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, default_collate

from flight import SetupError
from flight.core.batches import batches_of, check_wrapped, fetcher, fingerprint, inherited_fingerprint, place
from flight.data import ImageSet
from flight.models import Backbone, Supervised
from tests.tiny import federation

PIXELS = torch.randint(256, (12, 1, 2, 2), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
LABELS, ROWS = torch.arange(12), torch.arange(12)


class ByItem(ImageSet):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.added = 100 * ROWS

    def __getitem__(self, index):
        image, label = super().__getitem__(index)
        return image, label + int(self.added[index])


class ByBatch(ImageSet):
    def get_batch(self, indices):
        images, labels = super().get_batch(indices)
        return images, labels + 100 * indices


class ByBoth(ByItem):
    def get_batch(self, indices):
        images, labels = super().get_batch(indices)
        return images, labels + self.added[indices]


class Relabelling(ImageSet):
    def __init__(self, pixels, labels):
        super().__init__(pixels)
        self.labels = 101 * labels


class Forwarding(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index][0], 101 * index

    def __getattr__(self, name):
        return getattr(object.__getattribute__(self, "inner"), name)

    def __getstate__(self):  # Python 3.10 has no default, so its pickle would find that of `inner`
        return vars(self)


class Tensors(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index], 101 * index


class Several(Subset):
    def __getitems__(self, indices):
        return [(image, 101 * label) for image, label in super().__getitems__(indices)]


class Named(Subset):
    pass


def plain():
    return ImageSet(PIXELS, LABELS)


SUBCLASSES = [kind(PIXELS, LABELS) for kind in (ByItem, ByBatch, ByBoth, Relabelling)]
CHANGED = [
    *SUBCLASSES,
    Forwarding(plain()),
    Forwarding(Subset(plain(), range(12))),
    Tensors(PIXELS / 255, LABELS),
    Several(plain(), range(12)),
    Named(ByBatch(PIXELS, LABELS), range(12)),
]


def labels_of(data):
    return torch.cat([batch[1] for batch, _ in batches_of(data, torch.arange(len(data)), 2)]).tolist()


@pytest.mark.parametrize("data", CHANGED, ids=lambda data: type(data).__name__)
def test_what_a_subclass_or_wrapper_changes_is_never_passed_by(data):
    check_wrapped("data", data)
    assert labels_of(data) == labels_of(pickle.loads(cloudpickle.dumps(data))) == (101 * LABELS).tolist()
    assert labels_of(Subset(Subset(data, [7, 2, -1]), [2, 0])) == [1111, 707]
    assert fingerprint(data) != fingerprint(plain())
    assert type(place(data, torch.device("meta"))) is type(data)


@pytest.mark.parametrize("data", SUBCLASSES, ids=lambda data: type(data).__name__)
def test_subsets_read_through_the_subclass(data):
    part = data.subset([7, 2, 11]).subset([2, 0])
    assert labels_of(part) == [int(part[0][1]), int(part[1][1])] == [1111, 707]


def test_new_labels_lie_under_the_subclass():
    assert labels_of(ByItem(PIXELS, LABELS).subset([7, 2]).relabelled([0, 1])) == [700, 201]


def test_a_subclass_is_asked_for_the_very_batches_that_are_trained_on():
    class Counting(ImageSet):
        def get_batch(self, indices):
            return super().get_batch(indices)[0], torch.full_like(indices, len(indices))

    assert labels_of(Counting(PIXELS)) == [2] * 12


def test_a_base_class_may_batch_the_items_of_its_subclasses():
    class Base(Dataset):
        def get_batch(self, indices):
            return -default_collate([self[index] for index in indices.tolist()])

    class Own(Base):
        def __getitem__(self, index):
            return index

    assert fetcher(Own())(torch.tensor([1, 2])).tolist() == [-1, -2]


def test_fingerprints_of_plain_sets_and_inherited_ones_stay():
    assert fingerprint(plain()) == inherited_fingerprint(ByBatch(PIXELS, LABELS)) == plain().fingerprint()


def test_what_cannot_be_read_without_passing_something_by_is_refused():
    class Mixed(ByBatch):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], 0

    with pytest.raises(SetupError, match="get_batch that does both"):
        check_wrapped("data", Mixed(PIXELS))
    for wrapper in (ConcatDataset([plain(), ByBatch(PIXELS, LABELS)]), Forwarding(ByBatch(PIXELS, LABELS))):
        with pytest.raises(SetupError, match="single items of a ByBatch"):
            check_wrapped("data", Subset(wrapper, [0]))


def test_a_run_is_not_continued_on_what_a_subclass_makes_of_its_data(tmp_path):
    class Dark(ImageSet):
        def __getitem__(self, index):
            return super().__getitem__(index)[0] / 2, 0

    def fit(kind, rounds):
        model = Supervised(Backbone("mlp", channels=1, size=2, widths=[3]), 12)
        return federation(model, [12], lambda *_: kind(PIXELS, LABELS), output=tmp_path).fit(rounds)

    fit(ImageSet, 0)
    with pytest.raises(SetupError, match="subclass or wrapper"):
        fit(Dark, 1)
