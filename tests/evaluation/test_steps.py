"""Scoring against `Trainer.validate` and `Trainer.test`."""

import gc
import logging
import weakref

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset
from torchmetrics import MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC

from flight import Federation, LocalTraining
from tests.tiny import Net, federation, points

pytestmark = pytest.mark.filterwarnings("ignore:These classes are absent")
PACKAGES = pytest.mark.parametrize("pl", [lightning.pytorch, pytorch_lightning], ids=lambda pl: pl.__name__)
STAGES = pytest.mark.parametrize("stage", ["validation", "test"])
DATA = points(70, 9)
MOMENTS = ("start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end")


def classifier(pl, **members):
    def init(self):
        pl.LightningModule.__init__(self)
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 3))

    own = {
        "__init__": init,
        "training_step": lambda self, batch, index: F.cross_entropy(self.net(batch[0]), batch[1]),
        "configure_optimizers": lambda self: torch.optim.SGD(self.parameters(), lr=0.1),
    }
    return type("Classifier", (pl.LightningModule,), own | members)()


def by_flight(model, stage, data=DATA, rounds=0, local=None, **options):
    prefix, scored = (
        ("val/", {"validation_data": [data]}) if stage == "validation" else ("test/", {"test_data": data})
    )
    options |= {
        "local": LocalTraining(batch_size=32, **(local or {})),
        "progress": False,
        "accelerator": "cpu",
    }
    result = Federation(model, [points(8)], **scored, **options).fit(rounds)
    row = result.metrics.iloc[-1]
    own = [
        key for key in row.index if key.startswith(prefix) and not key.endswith(("_std", "_worst", "_site"))
    ]
    return {key.removeprefix(prefix): row[key] for key in own}, result.model


def by_trainer(pl, model, stage, data=None, **options):
    trainer = pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, **options)
    run = trainer.validate if stage == "validation" else trainer.test
    return run(model, DataLoader(DATA, batch_size=32) if data is None else data, verbose=False)[0]


@PACKAGES
@STAGES
def test_every_hook_is_called_in_lightnings_order_and_state(pl, stage):
    calls = []

    def noting(base, hook):
        def method(self, *args, **options):
            module = self if base is pl.LightningModule else args[1]
            trainer, numbers = (
                module.trainer,
                [a for a in (*args, *options.values()) if isinstance(a, int | str)],
            )
            state = (trainer.validating, trainer.testing, trainer.sanity_checking, torch.is_grad_enabled())
            inside = (module.training, *state) if "batch" in hook else state[:3]
            calls.append((base.__name__, hook, numbers, inside))
            return getattr(base, hook)(self, *args, **options)

        return method

    shared = ["setup", "teardown", *(f"on_{stage}_{moment}" for moment in MOMENTS)]
    own = ["prepare_data", "configure_model", f"on_{stage}_model_eval", f"on_{stage}_model_train"]
    own += ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"]
    watcher = type("Watcher", (pl.Callback,), {hook: noting(pl.Callback, hook) for hook in shared})
    members = {hook: noting(pl.LightningModule, hook) for hook in shared + own}
    members[f"{stage}_step"] = lambda self, batch: calls.append("step") or self.log("one", 1.0)
    members["configure_callbacks"] = lambda self: [watcher()]
    by_trainer(pl, classifier(pl, **members), stage)
    expected, calls[:] = calls[:], []
    by_flight(classifier(pl, **members), stage)
    assert calls == expected
    assert calls.count("step") == 3


def ways_to_log(pl, stage):
    def setup(self, stage):
        self.accuracy, self.right = MulticlassAccuracy(3), 0
        self.several = MetricCollection(
            {"auc": MulticlassAUROC(3), "micro": MulticlassAccuracy(3, average="micro")}
        )

    def step(self, batch, batch_idx):
        logits = self.net(batch[0])
        self.accuracy.update(logits, batch[1])
        self.several.update(logits, batch[1])
        self.log("loss", F.cross_entropy(logits, batch[1]))
        self.log("accuracy", self.accuracy)
        self.log("largest", logits.max(), reduce_fx="max")
        self.log("rows", len(logits), reduce_fx=torch.sum)
        self.log("by_batch", logits.mean(), batch_size=1)
        self.log_dict({"replaced": 5.0, "bits": float(8 * logits.element_size())})
        return logits.argmax(dim=1)

    def batch_end(self, outputs, batch, batch_idx, dataloader_idx=0):
        self.right += int((outputs == batch[1]).sum())

    def epoch_end(self):
        trainer, validating = self.trainer, stage == "validation"
        loader = trainer.val_dataloaders if validating else trainer.test_dataloaders
        self.log("counted", self.right / len(loader.dataset))
        self.log("batches", float((trainer.num_val_batches if validating else trainer.num_test_batches)[0]))
        self.log("read_back", trainer.callback_metrics["loss"] + trainer.callback_metrics["accuracy"])
        self.log("replaced", float(getattr(trainer, "left_behind", 0) + trainer.current_epoch))
        self.log("computed", self.accuracy.compute())
        self.log_dict(self.several)
        self.accuracy.reset()
        trainer.left_behind = 1

    hooks = {
        f"on_{stage}_batch_end": lambda self, trainer, module, outputs, *_: self.log(
            "mean", outputs.float().mean()
        )
    }
    members = {f"{stage}_step": step, f"on_{stage}_batch_end": batch_end, f"on_{stage}_epoch_end": epoch_end}
    callback = type("Mean", (pl.Callback,), hooks)
    return classifier(pl, setup=setup, configure_callbacks=lambda self: callback(), **members)


@PACKAGES
@STAGES
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_all_that_is_logged_equals_the_trainers(pl, stage, precision):
    scores, trained = by_flight(ways_to_log(pl, stage), stage, rounds=2, precision=precision)
    expected = by_trainer(pl, trained, stage, precision=precision)
    assert scores == pytest.approx(expected, rel=1e-5)
    assert (len(scores), scores["bits"]) == (14, 16 if precision == "bf16-mixed" else 32)


@PACKAGES
def test_scoring_prints_nothing_and_keeps_no_module(pl, capfd, caplog, recwarn):
    seen = []
    model = classifier(pl, test_step=lambda self, batch: seen.append(weakref.ref(self)) or self.log("n", 1))
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).addHandler(caplog.handler)
    by_flight(model, "test")
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).removeHandler(caplog.handler)
    assert (*capfd.readouterr(), caplog.text, recwarn.list) == ("", "", "", [])
    gc.collect()
    assert seen[0]() is None


def test_a_step_is_told_the_runs_time():
    def step(self, batch):
        self.log_dict({"epoch": self.current_epoch, "step": self.global_step, "of": self.trainer.max_epochs})

    model = classifier(lightning.pytorch, test_step=step)
    scores, _ = by_flight(model, "test", rounds=3, local={"count": "run", "epochs": 2})
    assert scores == {"epoch": 6, "step": 6, "of": 6}


def summed(items):
    sequences, labels = zip(*items, strict=True)
    return torch.stack([sequence.sum(dim=0) for sequence in sequences]), torch.tensor(labels)


def ragged(size, seed):
    return [(torch.stack([x / (n % 4 + 1)] * (n % 4 + 1)), y) for n, (x, y) in enumerate(points(size, seed))]


@PACKAGES
@STAGES
def test_a_data_module_brings_its_batches_and_its_hooks(pl, stage):
    class Shifted(pl.LightningDataModule):
        offset = 3

        def test_dataloader(self):
            return DataLoader(ragged(23, 9), batch_size=5, drop_last=True, collate_fn=summed)

        val_dataloader = test_dataloader

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] + self.offset, batch[1]

    def step(self, batch):
        self.log("loss", self.training_step(batch, 0))
        self.log("rows", float(len(batch[1]) + self.trainer.datamodule.offset), reduce_fx="sum")

    scores, model = by_flight(classifier(pl, **{f"{stage}_step": step}), stage, Shifted())
    assert scores == pytest.approx(by_trainer(pl, model, stage, Shifted()))


@pytest.mark.parametrize("form", ["loader", "sampler", "collate_fn", "module"])
def test_every_scored_set_may_come_in_any_form(form):
    class Shifted(lightning.LightningDataModule):
        def __init__(self, size, seed):
            super().__init__()
            inputs, labels = points(size, seed).tensors
            self.data, self.seed = TensorDataset(inputs + seed, labels), seed

        def test_dataloader(self):
            return DataLoader(self.data, batch_size=7)

        train_dataloader = val_dataloader = test_dataloader

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0] - self.seed, batch[1]

    def sampled(size, seed):
        more = TensorDataset(*map(torch.cat, zip(points(size, seed).tensors, points(9).tensors, strict=True)))
        return DataLoader(more, batch_size=7, sampler=SubsetRandomSampler(range(size)))

    def scores(make, clients=points, **local):
        options = {
            "test_data": {"a": make(20, 5), "b": make(30, 6)},
            "validation_data": [make(25, 7)],
            "knn_data": (make(60, 8), make(30, 9)),
            "unseen_data": [(make(9, 10), make(20, 11))],
        }
        row = federation(Net(), [12], clients, local, **options).fit(0).metrics.iloc[0]
        return row.drop(["time/evaluation", "knn/layer"]).to_dict()

    makers = {
        "loader": lambda *of: DataLoader(ragged(*of), 7, collate_fn=summed),
        "sampler": sampled,
        "module": Shifted,
    }
    found = scores(ragged, ragged, collate_fn=summed) if form == "collate_fn" else scores(makers[form])
    assert found == pytest.approx(scores(points), abs=1e-4)
