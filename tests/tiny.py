"""Small modules, data sets and runs that many tests share."""

import json

import pytest
import torch
from lightning import LightningModule
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from flight import Callback, ClientRule, Federation, LocalTraining
from flight.core.codec import decode
from flight.core.weights import Weights
from flight.data import Augment, ImageSet
from flight.models import BYOL, Backbone
from flight.runfolder.checkpoint import Checkpoints

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


class Net(LightningModule):
    """A user's classifier, which knows nothing of flight."""

    def __init__(self, lr=0.1, norm=False, dropout=0.0, momentum=0.0):
        super().__init__()
        torch.manual_seed(0)
        middle = nn.BatchNorm1d(6) if norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(4, 6), middle, nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(6, 3)
        self.lr, self.momentum = lr, momentum

    def encode(self, x):
        return self.body(x)

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=self.momentum)


def points(size, seed=0):
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(dim=1))


def pictures(size, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(torch.rand(size, 1, 8, 8, generator=generator), torch.arange(size) % 3)


def images(size, seed=0):
    pixels, labels = pictures(size, seed).tensors
    return ImageSet((255 * pixels).byte(), labels)


def encoder_model(kind=BYOL, **options):
    torch.manual_seed(0)
    backbone = Backbone("cnn", channels=1, size=8, widths=[4, 6])
    return kind(backbone, augment=Augment(), hidden=8, out=4, **options)


def federation(model=None, sizes=(12, 20, 8), make=points, local=None, **options):
    data = [make(size, seed) for seed, size in enumerate(sizes)]
    local = LocalTraining(**{"batch_size": 4, "loop": "lean", **(local or {})})
    options = {"progress": False, "accelerator": "cpu", **options}
    return Federation(Net() if model is None else model, data, local=local, **options)


class Spy(ClientRule):
    """Notes, by (round, client), the batches and the tensors before and after training."""

    def __init__(self):
        self.batches, self.before, self.after = {}, {}, {}

    def on_receive(self, model, visit):
        self.before[visit.round, visit.client] = copied(model)

    def on_batch(self, batch, visit):
        self.batches.setdefault((visit.round, visit.client), []).append(batch)
        return batch

    def on_send(self, model, visit):
        self.after[visit.round, visit.client] = copied(model)


class CrashError(Exception):
    pass


class CrashAt(Callback):
    """Fails in a round once its first client has been accepted, so that half a round is left behind."""

    def __init__(self, round):
        self.round = round

    def on_update(self, update, round):
        if round.number == self.round:
            raise CrashError


def copied(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


def under(prefix, tensors):
    return {
        name.removeprefix(f"{prefix}."): t for name, t in tensors.items() if name.startswith(f"{prefix}.")
    }


def differences(a, b, where=""):
    """The places at which two values differ in any bit, through any nesting."""
    if isinstance(a, torch.Tensor):
        if a.dtype != b.dtype or not torch.equal(a, b):
            yield where
    elif isinstance(a, dict | Weights):
        yield from (f"{where}/{key} is on one side only" for key in set(a) ^ set(b))
        for key in a:
            yield from differences(a[key], b[key], f"{where}/{key}") if key in b else ()
    elif isinstance(a, list | tuple) and len(a) == len(b):
        for index, (left, right) in enumerate(zip(a, b, strict=True)):
            yield from differences(left, right, f"{where}/{index}")
    elif a.tolist() != b.tolist() if hasattr(a, "tolist") else isinstance(a, list | tuple) or a != b:
        yield f"{where}: {a} and {b}"


def assert_same(a, b):
    assert list(differences(a, b)) == []


def rows_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def untimed(rows):
    return [{key: value for key, value in row.items() if not key.startswith("time/")} for row in rows]


def outcome(result):
    return {"model": copied(result.model), "rows": untimed(result._run.rows)}


def stored(folder, finished=True):
    """All that a run has left in its folder, timings aside."""
    checkpoint = Checkpoints(folder / "checkpoints").newest()
    clients = {
        key: decode((folder / "checkpoints" / "clients" / f"{key}.{round}.safetensors").read_bytes())
        for key, (round, _) in checkpoint.clients.items()
    }
    final = [*folder.glob("model.safetensors"), *folder.glob("clients/*.safetensors")]
    assert final or not finished
    final += folder.glob("encoders/**/*.safetensors")
    return {
        "weights": checkpoint.weights,
        "callbacks": {name: state for name, state in checkpoint.callbacks.items() if state},
        "clients": clients,
        "rows": untimed(rows_of(folder)),
        "final": {str(path.relative_to(folder)): load_file(path) for path in final},
    }
