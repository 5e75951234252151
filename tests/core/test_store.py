import gc
import weakref

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch

from flight import Callback, SetupError, Weights
from flight.aggregators import FedDyn
from flight.core import seeding
from flight.core.codec import decode, encode
from flight.core.sharing import shared_names
from flight.core.store import ClientStore
from tests.tiny import Net, assert_same, federation


def test_state_comes_back_from_bytes_with_its_types():
    shared = torch.arange(6.0).view(2, 3)
    tree = {
        1: (shared, shared.T, torch.tensor(3, dtype=torch.int16)),
        "rest": [
            None,
            0.1,
            "x",
            {4},
            np.arange(3),
            Weights.of(Net(norm=True)),
            torch.ones(2, dtype=torch.bfloat16),
        ],
    }
    assert_same(decode(encode(tree)), tree)


def test_state_that_would_need_pickling_is_refused_with_its_place():
    with pytest.raises(SetupError, match="object at /a/b cannot be saved"):
        encode({"a": {"b": object()}})


def test_the_cache_is_bounded_and_loses_nothing(tmp_path):
    store = ClientStore(tmp_path, cache_bytes=3 * 41_100)
    for client in range(50):
        store.put(client, "part", torch.full((10_000,), float(client)))
    values = [weakref.ref(store.get(client, "part")) for client in range(50)]
    assert sum(value() is not None for value in values) == 3
    assert [store.get(client, "part")[0].item() for client in range(50)] == list(range(50))
    assert store.get(50, "part") is None


@pytest.mark.parametrize("loop", ["lean", "lightning"])
def test_tensors_files_and_processes_level_off(loop, tmp_path):
    class Census(Callback):
        def on_row(self, row, run):  # when no checkpoint is being written in the background
            if row["round"] in (5, 15):
                gc.collect()
                tensors = sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects())
                counts.append((tensors, psutil.Process().num_fds(), len(psutil.Process().children())))

    counts = []
    options = {"aggregator": FedDyn(alpha=0.1), "callbacks": [Census()], "local": {"loop": loop}}
    federation(sizes=[4] * 100, clients_per_round=3, cache_mb=0, output=tmp_path, **options).fit(15)
    assert all(late <= early for early, late in zip(*counts, strict=True))


def test_derived_seeds_do_not_collide_where_plain_entropy_would():
    keys = [(1, "a", 2), (1, "a", 2, 0), (1, "a", 0, 2), (1, "b", 2), (2, "a", 1), (1 + 2**32, "a", 2)]
    assert len({seeding.derive(*key) for key in keys}) == len(keys)


def test_private_parts_match_whole_paths():
    model = Net()
    model.head_two, model.private_modules = torch.nn.Linear(1, 1, bias=False), ["head"]
    assert shared_names(model) == {"body.0.weight", "body.0.bias", "head_two.weight"}
    model.private_modules = ["haed"]
    with pytest.raises(SetupError, match="Did you mean head"):
        shared_names(model)


def test_the_bytes_are_a_file_that_safetensors_reads():
    kinds = (torch.bool, torch.float64, torch.bfloat16, torch.int32)
    tensors = [torch.arange(3).to(kind) for kind in kinds] + [torch.empty(0, 2), torch.eye(3)[:1, 0]]
    assert_same(safetensors.torch.load(encode(tensors)), {str(index): t for index, t in enumerate(tensors)})


@pytest.mark.parametrize("cache_bytes", [0, 10**6])
def test_what_is_removed_stays_gone_even_while_it_is_being_written(tmp_path, cache_bytes):
    store = ClientStore(tmp_path, cache_bytes)
    store.put(0, "saved", torch.ones(2))
    store.put(0, "passing", torch.ones(2))
    store.remove(0, "passing")
    flush = store.begin_flush()
    store.remove(0, "saved")
    store.end_flush(files := flush())
    assert (list(files), store.get(0, "saved"), store.begin_flush()()) == (["0.saved"], None, {})
    assert [path.name for path in tmp_path.iterdir()] == ["0.saved.0.safetensors"]
