import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset

from flight import Federation, SetupError
from flight.analysis import read_runs
from flight.data import ImageSet
from flight.data.overlap import content_keys
from flight.evaluation import KNNMonitor
from flight.models import Backbone, Supervised

PIXELS = torch.randint(256, (60, 1, 4, 4), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
LABELS = torch.arange(60)  # each image is its own class, so only a leak is ever right
WHOLE, FLOATS = ImageSet(PIXELS, LABELS), PIXELS / 255


class Flipped(Dataset):
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index][0].flip(-1), self.inner[index][1]


class Dimmed(ImageSet):
    def __getitem__(self, index):
        return super().__getitem__(index)[0] / 2, index


def first_row(trained, **options):
    torch.manual_seed(0)
    model = Supervised(Backbone("mlp", channels=1, size=4, widths=[64]), 60)
    return Federation(model, [trained], accelerator="cpu", progress=False, **options).fit(0).metrics.iloc[0]


TEN = range(25, 35)
SAME_TEN = {
    "subset": WHOLE.subset(TEN),
    "relabelled": WHOLE.subset(TEN).relabelled(LABELS[25:35]),
    "nested": Subset(Subset(WHOLE.subset(range(20, 60)), range(40)), range(5, 15)),
    "slice": ImageSet(PIXELS[25:35], LABELS[25:35]),
    "loaded again": ImageSet(PIXELS.clone(), LABELS).subset(TEN),
    "joined": ConcatDataset([WHOLE.subset(range(25, 28)), WHOLE.subset(range(28, 35))]),
    "subclass": Dimmed(PIXELS, LABELS).subset(TEN),
    "wrapper": Flipped(WHOLE.subset(TEN)),
}
COPIES = {
    "pixels": ImageSet(PIXELS[25:35].clone(), LABELS[25:35]),
    "floats": TensorDataset(FLOATS[25:35], LABELS[25:35]),
    "list": [WHOLE[row] for row in TEN],
}


@pytest.mark.parametrize("kind", [*SAME_TEN, *COPIES])
def test_scored_examples_that_clients_train_on_are_counted(kind):
    with pytest.warns(UserWarning, match="5 of the 10 examples on which test/"):
        first_row(WHOLE.subset(range(30)), test_data=(SAME_TEN | COPIES)[kind])


@pytest.mark.parametrize("argument", ["client_test_data", "validation_data"])
def test_the_count_reaches_compare(argument, tmp_path):
    with pytest.warns(UserWarning, match="10 of the 10"):
        first_row(WHOLE, output=tmp_path, **{argument: [COPIES["floats"]]})
    assert "scored on 10 examples that it also learnt from" in read_runs(tmp_path).notes[0]


@pytest.mark.filterwarnings("error:.*flatters")
@pytest.mark.parametrize("kind", [*SAME_TEN, *COPIES])
def test_sets_that_lie_apart_get_no_warning(kind):
    first_row(WHOLE.subset(range(25)), test_data=(SAME_TEN | COPIES)[kind])


@pytest.mark.filterwarnings("error:.*flatters")
@pytest.mark.parametrize("kind", SAME_TEN)
def test_a_query_never_votes_for_itself(kind):
    bank = WHOLE.subset([*range(60), *TEN])  # which holds each query twice
    monitor = KNNMonitor(bank, SAME_TEN[kind], k=2)
    assert first_row(WHOLE.subset(range(4)), callbacks=[monitor])["knn/top1"] == 0


def test_many_small_sets_have_the_keys_that_each_has_alone():
    small = [Subset(TensorDataset(FLOATS[row % 50 :][:5]), [3, row % 3]) for row in range(300)]
    others = [
        TensorDataset(PIXELS[:3]),
        TensorDataset(FLOATS[:2, 0]),
        WHOLE,
        TensorDataset(torch.rand(3, 9000)),
    ]
    sets = [*small, *others, COPIES["list"], *small[:2]]
    keys = content_keys(sets).tolist()
    assert keys == [key for data in sets for key in content_keys([data]).tolist()]
    assert keys[:4] == content_keys([WHOLE.subset([3, 0, 4, 2])]).tolist()


def test_slices_of_one_tensor_are_the_same_examples():
    sets = (TensorDataset(FLOATS, LABELS), TensorDataset(FLOATS[25:35], LABELS[25:35]))
    assert first_row(WHOLE.subset(range(4)), knn_data=sets)["knn/top1"] == 0


def test_copies_of_the_queries_in_the_bank_are_announced():
    with pytest.warns(UserWarning, match="10 of the 10 examples on which knn/.* in the bank"):
        first_row(WHOLE.subset(range(4)), knn_data=(WHOLE, COPIES["floats"]))


def test_a_bank_of_the_query_alone_is_refused():
    with pytest.raises(SetupError, match="nothing but"):
        first_row(WHOLE, knn_data=(WHOLE.subset([3]), WHOLE.subset([3])))
