"""Every method at a tiny size, through the public interface alone, so that older commits can run this too.

`python -m tests.methods FOLDER [NAME ...]` trains them in FOLDER, and `--half` stops each after round 3.
Some runs of STATEFUL are also stored as fixtures: to change one, add another instead. Give a new method as
the words of a command, since an older commit could not import its class.
"""

import argparse
import sys
from argparse import Namespace
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from lightning import LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from flight import Callback, ClientRule, Federation, LocalTraining
from flight.aggregators import ATC, FedAdam, FedAvgM
from flight.cli import main
from flight.data import Augment, ImageSet
from flight.evaluation import EarlyStopping
from flight.models import BYOL, Backbone, MultiTask
from flight.rules import FedEMA
from flight.tracking import WandbTracker
from tests.tiny_text import made_up, save_bert, write_rows

ROUNDS, HALF = 6, 3
QUIET = f"rounds={ROUNDS} wandb.mode=disabled progress=false accelerator=cpu "
SMALL = QUIET + "data.limit=120 data.test_limit=40 data.size=8 backbone.widths=[3,4] local.batch_size=8 "
SMALL += "local.steps=2 local.loop=lean evaluate_every=2 "
ENCODER = SMALL + "clients=4 clients_per_round=3 model.hidden=6 model.out=4 "
CLASSIFIER = SMALL + "model=supervised clients=8 partition=dirichlet partition.alpha=1 partition.min_size=4 "
SAMPLED = CLASSIFIER + "clients_per_round=3 "
HELD_OUT = SAMPLED + "partition.holdout=0.2 evaluate_every=3 "
TASKS = QUIET + "experiment=atc_digits data.limit=160 data.test_limit=60 data.size=8 backbone.widths=[3,4] "
TASKS += "model.hidden=4 model.out=2 local.steps=2 local.batch_size=8 clients=4 evaluate_every=6 "
CIRCLES = TASKS + "clients_per_round=3 aggregator.top_k=2 aggregator.probe_size=8 "


class Counting(LightningModule):
    """A user's module with a private head, extra state, a scheduler, and settings inside other objects."""

    private_modules = ("head",)

    def __init__(self, options):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh()), nn.Linear(5, 3)
        self.options, self.criterion = options, partial(F.cross_entropy, label_smoothing=0.1)
        self.seen = 0

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, batch_idx):
        self.seen += 1
        return self.criterion(self(batch[0]), batch[1]) * (1 + 1 / self.seen)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.options.lr)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    def get_extra_state(self):
        return {"seen": self.seen}

    def set_extra_state(self, state):
        self.seen = state["seen"]


class Damping(Callback):
    """Shrinks each delta by how many came before it."""

    def __init__(self, rate):
        self.rate = rate

    def setup(self, run):
        self.count = 0

    def transform_updates(self, updates, round):
        for update in updates:
            self.count += 1
            update.delta = update.delta * self.rate**self.count
            yield update

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Tally(Callback):
    """A monitor with state."""

    def __init__(self, step):
        self.step = step

    def setup(self, run):
        self.total = 0

    def on_round_end(self, round):
        self.total += self.step
        round.log(f"tally/{self.step}", self.total)

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Tiring(ClientRule):
    def adjust_gradients(self, model, visit):
        visit.state["steps"] = visit.state.get("steps", 0) + 1
        for _, parameter in visit.trained_parameters(model):
            parameter.grad.div_(visit.state["steps"])


class Tires(Callback):
    """Changes the results through its rule alone."""

    def rules(self):
        return [Tiring()]


def _points(seed):  # whole numbers, so that every processor draws the same
    x = torch.randint(-8, 9, (12, 4), generator=torch.Generator().manual_seed(seed)) / 4
    return TensorDataset(x, x[:, :3].argmax(dim=1))


def _images(seed):
    pixels = torch.randint(256, (12, 1, 8, 8), generator=torch.Generator().manual_seed(seed))
    return ImageSet(pixels.byte(), torch.arange(12) % 3)


def _backbone():
    return Backbone("cnn", channels=1, size=8, widths=[3, 4])


def _own_module():
    local = LocalTraining(batch_size=4, keep_optimizer=True)
    parts = {"aggregator": FedAvgM(), "local": local, "test_data": _points(9)}
    return Counting(Namespace(lr=0.05)), _points, parts


def _own_callbacks():
    callbacks = [Damping(0.99), Tally(100), Damping(0.9), Tally(1), Tires()]
    return Counting(Namespace(lr=0.05)), _points, {"aggregator": FedAdam(), "callbacks": callbacks}


def _early_stopping():
    parts = {
        "callbacks": [EarlyStopping("val/loss", 9)],
        "validation_data": [_points(7 + n) for n in range(3)],
    }
    return Counting(Namespace(lr=0.05)), _points, parts


def _byol():
    model = BYOL(_backbone(), augment=Augment(), hidden=6, out=4)
    return model, _images, {"rules": [FedEMA()], "knn_data": (_images(8), _images(9))}


def _atc():
    def model(client):
        return MultiTask(_backbone(), 3, augment=Augment(), hidden=4, out=2)

    local = LocalTraining(batch_size=4, loop="lean", keep_statistics=True)
    return model, _images, {"aggregator": ATC(assign_rounds=2, top_k=2, probe_size=4), "local": local}


STATEFUL = {
    "fedema": ENCODER + "update=fedema",
    "fedema_global": ENCODER + "update=fedema update.divergence=global update.selective=false "
    "local.loop=lightning",
    "fedu": ENCODER + "update=fedu",
    "moco": ENCODER + "model=moco model.queue=20",
    "standalone": ENCODER + "aggregator=local local.optimizer=adam local.keep_optimizer=true",
    "private_head": SAMPLED + "model.private_head=true local.keep_statistics=true",
    "feddyn": SAMPLED + "aggregator=feddyn aggregator.eval_model=all_mean partition.holdout=0.2",
    "fedadam": SAMPLED + "aggregator=fedadam",
    "fedavgm": SAMPLED + "aggregator=fedavgm",
    "similarity": SAMPLED + "sampler=clustered_similarity",
    "bulyan": CLASSIFIER + "aggregator=bulyan aggregator.f=1 byzantine=gaussian",
    "atc_stopped_in_assign": CIRCLES + "aggregator.assign_rounds=4",
    "atc_stopped_in_contrast": CIRCLES + "aggregator.assign_rounds=1",
    "pooled": TASKS + "aggregator=pooled",
    "python_module": _own_module,
    "python_callbacks": _own_callbacks,
    "python_early_stopping": _early_stopping,
    "python_fedema": _byol,
    "python_atc": _atc,
    "scaffold": SAMPLED + "aggregator=scaffold local.momentum=0.9",
    "scaffold_stacked": SAMPLED + "aggregator=scaffold aggregator.size_weighted=true local.stack=2",
    "fedyogi": SAMPLED + "aggregator=fedyogi",
    "fedadagrad": SAMPLED + "aggregator=fedadagrad",
    "fedbuff": SAMPLED + "aggregator=fedbuff aggregator.buffer=2 conditions=stragglers compression=quantize",
    "deadline": SAMPLED
    + "aggregator=fednova conditions=stragglers conditions.deadline=2 conditions.late=partial",
    "private": SAMPLED + "privacy=gaussian privacy.noise_multiplier=1 compression=topk conditions=dropout "
    "local.keep_statistics=true local.stack=2",
    "moon": SAMPLED + "rules=[moon]",
    "fedbn": HELD_OUT + "personal=fedbn",
    "fedper": HELD_OUT + "personal=fedper",
    "fedrep": HELD_OUT + "personal=fedrep personal.head_epochs=1",
    "ditto": HELD_OUT + "personal=ditto",
    "finetune": HELD_OUT + "personal=finetune local.keep_statistics=true",
    "fedema_simclr": ENCODER
    + "model=simclr update=fedema rules=[feddecorr,client_id] rules.client_id.hidden=6",
    "ldawa": ENCODER
    + "method=ldawa update=fedu update.threshold=0 aggregator.warmup=1 aggregator.weighting=loss "
    "backbone.norm=group_ws",
    "fedsc": ENCODER + "method=fedsc model.passes=2 model.noise=0.01",
    "orchestra": ENCODER + "method=orchestra model.clusters=4 model.local_clusters=3 model.cluster_steps=5",
}
ENCODERS = """byol byol_no_ema byol_no_ema_no_sg byol_no_predictor byol_no_sg simclr simsiam simsiam_no_sg symmetric
symmetric_no_sg barlow_twins vicreg spectral fedx ssd""".split()
METHODS = {
    **STATEFUL,
    **{name: ENCODER + f"model={name}" for name in ENCODERS},
    **{name: CLASSIFIER + f"aggregator={name}" for name in ("fedavg", "fedprox", "fednova")},
    **{
        f"{name}_under_{fault}": CLASSIFIER + f"aggregator={name} byzantine={fault}"
        for name, fault in zip(
            ("krum", "multi_krum", "median", "trimmed_mean"),
            ("sign_flip", "label_flip", "alie", "ipm"),
            strict=True,
        )
    },
    **{name: SAMPLED + f"sampler={name}" for name in ("md", "clustered_size")},
    **{
        name: SAMPLED.replace("backbone.widths=[3,4]", f"backbone={name}") + "data.size=32 local.steps=1"
        for name in ("mlp", "lenet", "convnet")
    },
    "resnet18": SAMPLED.replace("backbone.widths=[3,4]", "backbone=resnet18") + "clients_per_round=1",
    "fedu2": ENCODER + "method=fedu2 aggregator.server_lr=0.1",
    "moco_v2": ENCODER + "model=moco_v2 model.queue=20 augment=moco",
    "shared_target": ENCODER + "update.aggregate_encoder=target update.encoder=both",
    "bf16": ENCODER + "precision=bf16-mixed local.accumulate=2 local.clip_norm=0.5 local.schedule=linear",
    "default_loop": ENCODER.replace("local.loop=lean", "") + "update=fedema aggregator=feddyn",
    "text": QUIET + "experiment=atc_text local.steps=1 aggregator.assign_rounds=2 aggregator.assign_steps=1 "
    "evaluate_every=6 model.max_new_tokens=4 model.pretrained=bert data.root=text",
}


def train(name, folder, half=False):
    """Train, or continue, one of METHODS. "text" needs `write_text_inputs` in the working folder."""

    def interrupt(tracker, row, run):
        if row["round"] == HALF:
            raise KeyboardInterrupt

    with mock.patch.object(WandbTracker, "on_row", interrupt) if half else nullcontext():
        if isinstance(METHODS[name], str):
            status, expected = main(["train", *METHODS[name].split(), f"output={folder}"]), 130 if half else 0
            assert status == expected, f"The command's exit status is {status}."
            return
        torch.manual_seed(0)
        model, data, parts = METHODS[name]()
        parts = {"local": LocalTraining(batch_size=4, loop="lean"), "accelerator": "cpu", **parts}
        parts["callbacks"] = [*parts.get("callbacks", ()), WandbTracker(mode="disabled")]
        with suppress(KeyboardInterrupt) if half else nullcontext():
            Federation(model, [data(n) for n in range(3)], output=folder, progress=False, **parts).fit(ROUNDS)


def write_text_inputs(folder):
    save_bert(folder / "bert", positions=512)
    tasks = {"ag_news": "classification", "sst2": "classification"}
    for name, task in {**tasks, "xquad_en": "question_answering", "squad_qg": "generation"}.items():
        write_rows(folder / "text" / name / "train.jsonl", made_up(task, 20))
        write_rows(folder / "text" / name / "test.jsonl", made_up(task, 5, seed=1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=list(STATEFUL))
    parser.add_argument("--half", action="store_true")
    args = parser.parse_args()
    failed = False
    for name in args.names:
        try:
            train(name, args.folder / name, args.half)
        except Exception as error:  # an older commit may not know this method
            print(f"{name} failed: {error!r}", file=sys.stderr)
            failed = True
    sys.exit(failed)
