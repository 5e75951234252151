"""A user's module gives what it gives under a plain Trainer, whichever package it comes from."""

import logging
import operator
import re
import warnings

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

import flight
from flight import Federation, LocalTraining, SetupError
from tests.tiny import Net, assert_same, copied, federation, points

DATA = points(14)
ENGINES = [{"loop": "lightning"}, {"loop": "lean"}, {"loop": "graph"}, {"stack": 2}]


def plain_fit(model, epochs, package=lightning.pytorch, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = package.Trainer(
            max_epochs=epochs, accelerator="cpu", limit_val_batches=0, **quiet, **options
        )
        trainer.fit(model, DataLoader(DATA, 4))
    return copied(model)


class Last(flight.ClientRule):
    """Has the trained tensors themselves: adding a delta to the weights rounds."""

    fastest_loop = "graph"

    def on_send(self, model, visit):
        visit.reply("trained", copied(model))


class Replace(flight.Aggregator):
    def aggregate(self, updates, round):
        (update,) = updates
        model = round.run.evaluated_model()
        model.load_state_dict(update.replies["trained"])
        return flight.Weights.of(model)


def federated_fit(model, rounds=1, **local):
    parts = {"rules": [Last()], "aggregator": Replace(), "progress": False, "accelerator": "cpu"}
    return copied(
        Federation(model, [DataLoader(DATA, 4)], local=LocalTraining(**local), **parts).fit(rounds).model
    )


class Older(pytorch_lightning.LightningModule):
    fastest_loop = "graph"

    def __init__(self):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net().body.append(nn.Linear(6, 3))

    def forward(self, x):
        return self.net(x)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 2 * batch[0], batch[1]

    def training_step(self, batch):
        self.log("loss", loss := F.cross_entropy(self(batch[0]), batch[1]))
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Normed(Net):
    fastest_loop = "graph"

    def __init__(self, norm=nn.utils.weight_norm):
        super().__init__()
        self.head = norm(self.head)


class Parametrized(Normed):
    fastest_loop = "graph"

    def __init__(self):
        super().__init__(parametrizations.weight_norm)


class Marked(Net):
    fastest_loop = "graph"

    def __init__(self):
        super().__init__()
        self.head.weight.decay = 0.5
        self.through = lambda x: self.head(self.body(x))

    def forward(self, x):
        return self.through(x)

    def configure_optimizers(self):
        groups = [{"params": [p], "weight_decay": getattr(p, "decay", 0)} for p in self.parameters()]
        return torch.optim.SGD(groups, lr=0.1)


class Masked(Net):
    def __init__(self):
        super().__init__()
        self.head.weight.register_hook(lambda gradient: gradient * (self.head.weight.detach() > 0))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("local", ENGINES, ids=str)
@pytest.mark.parametrize("kind", [Older, Normed, Parametrized, Marked])
def test_a_module_trains_as_under_a_plain_trainer_in_every_loop(kind, local):
    expected = plain_fit(kind(), 2, pytorch_lightning if kind is Older else lightning.pytorch)
    torch.testing.assert_close(
        federated_fit(kind(), epochs=2, **local), expected, rtol=0, atol=1e-6 * ("stack" in local)
    )


def test_hooks_on_parameters_act_in_the_copies():
    assert_same(federated_fit(Masked()), plain_fit(Masked(), 1))


class Everything(Marked):
    def __init__(self):
        super().__init__()
        nn.utils.weight_norm(self.body[0])
        parametrizations.weight_norm(self.head)
        self.head.bias.decay = 0.5
        self.head.bias.register_hook(lambda gradient: 2 * gradient)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated", "ignore:backward hook")
def test_all_that_reaches_other_workers():
    one, two = (copied(federation(Everything(), workers=workers).fit(1).model) for workers in (1, 2))
    assert_same(one, two)


def test_the_older_package_prints_no_banner_and_is_scored(caplog, capfd):
    logger, x, y = logging.getLogger("pytorch_lightning"), *DATA.tensors
    logger.addHandler(caplog.handler)
    try:
        for kind in (Net, Older):
            result = federation(kind(), local={"loop": "lightning"}, test_data=DATA).fit(1)
    finally:
        logger.removeHandler(caplog.handler)
    assert (caplog.text, *capfd.readouterr()) == ("", "", "")
    assert result.metrics["test/loss"][1] == pytest.approx(F.cross_entropy(result.model(2 * x), y).item())


class Sharp(torch.optim.SGD):
    """Asks for the gradient twice, the second time from a point nearby."""

    def step(self, closure):
        closure()
        parameters = [p for group in self.param_groups for p in group["params"]]
        shifts = [0.05 * p.grad for p in parameters]
        with torch.no_grad():
            torch._foreach_add_(parameters, shifts)
        closure()
        with torch.no_grad():
            torch._foreach_sub_(parameters, shifts)
        super().step()


class Polyak(torch.optim.SGD):
    def step(self, closure=None):
        self.param_groups[0]["lr"] = 0.1 * closure().item()
        super().step()


class Remembering(torch.optim.SGD):
    def zero_grad(self, set_to_none=True):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None if parameter.grad is None else parameter.grad / 2


def shrinking(parameters):
    def shrink(optimizer, *_):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.data.mul_(0.9)

    optimizer = torch.optim.SGD(parameters, 0.1)
    optimizer.register_step_pre_hook(shrink)
    return optimizer


OPTIMIZERS = {
    "sharp": lambda p: Sharp(p, 0.1),
    "polyak": lambda p: Polyak(p, 0.1),
    "own zero_grad": lambda p: Remembering(p, 0.1),
    "hook": shrinking,
    **{name: getattr(torch.optim, name) for name in ("Adafactor", "ASGD", "NAdam", "Rprop", "RMSprop")},
}
SCHEDULERS = {
    "step": lambda o, t: lr_scheduler.StepLR(o, 1, 0.5),
    "every other step": lambda o, t: {
        "scheduler": lr_scheduler.ExponentialLR(o, 0.8),
        "interval": "step",
        "frequency": 2,
    },
    "every other epoch": lambda o, t: {"scheduler": lr_scheduler.ExponentialLR(o, 0.8), "frequency": 2},
    "cosine": lambda o, t: lr_scheduler.CosineAnnealingLR(o, t.max_epochs),
    "one cycle": lambda o, t: {
        "scheduler": lr_scheduler.OneCycleLR(o, 0.3, t.estimated_stepping_batches),
        "interval": "step",
    },
    "sequence": lambda o, t: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, total_iters=2), lr_scheduler.ExponentialLR(o, 0.5)], [2]
    ),
}


class Chosen(Net):
    def __init__(self, optimizer=None, scheduler=None):
        super().__init__(norm=True, momentum=0.9)
        self.optimizer, self.scheduler = optimizer, scheduler

    def configure_optimizers(self):
        if self.optimizer:
            return OPTIMIZERS[self.optimizer](self.parameters())
        optimizer = super().configure_optimizers()
        return [optimizer], [SCHEDULERS[self.scheduler](optimizer, self.trainer)]


@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize(
    "choice", [*((name, None) for name in OPTIMIZERS), *((None, name) for name in SCHEDULERS)], ids=str
)
def test_the_lean_loop_gives_a_plain_trainers_bits_with_unusual_optimisers_and_schedulers(choice, accumulate):
    expected = plain_fit(Chosen(*choice), 4, accumulate_grad_batches=accumulate, gradient_clip_val=0.5)
    assert_same(
        federated_fit(Chosen(*choice), epochs=4, accumulate=accumulate, clip_norm=0.5, loop="lean"), expected
    )


@pytest.mark.parametrize("loop", ["lightning", "lean"])
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_counted_over_the_run_three_rounds_are_one_long_fit(scheduler, loop):
    expected = plain_fit(Chosen(None, scheduler), 3, accumulate_grad_batches=3)
    local = {"accumulate": 3, "count": "run", "keep_optimizer": True, "loop": loop}
    assert_same(federated_fit(Chosen(None, scheduler), rounds=3, **local), expected)


class Timed(Net):
    def training_step(self, batch, batch_idx):
        trainer = self.trainer
        self.log("current_epoch", float(self.current_epoch), reduce_fx="max")
        self.log("global_step", float(self.global_step), reduce_fx="max")
        self.log("max_epochs", float(trainer.max_epochs))
        self.log("estimated_stepping_batches", float(trainer.estimated_stepping_batches))
        self.log("round", float(flight.current_visit().round))
        return super().training_step(batch, batch_idx)

    def on_train_start(self):
        self.log("client", float(flight.current_visit().client))


class OnlyInRoundThree(flight.Sampler):
    def sample(self, round):
        return {0: 0.5, 1: 0.5} if round.number == 3 else {0: 1.0}


@pytest.mark.parametrize("local", [{"loop": "lightning"}, {"loop": "lean"}, {"stack": 2}], ids=str)
def test_a_client_counts_the_rounds_that_it_missed_and_knows_its_visit(local):
    local = {**local, "count": "run", "epochs": 2, "schedule_rounds": 5}
    row = federation(Timed(), local=local, sampler=OnlyInRoundThree()).fit(3).metrics.iloc[3]
    names = "current_epoch global_step max_epochs estimated_stepping_batches round client".split()
    assert [row[f"client/1/train/{name}"] for name in names] == [5, 29, 10, 50, 3, 1]
    assert flight.current_visit() is None


class ByClient(Net):
    fastest_loop = "graph"

    def training_step(self, batch, batch_idx):
        return (1 + flight.current_visit().client) * super().training_step(batch, batch_idx)


@pytest.mark.parametrize("local", ENGINES[2:], ids=str)
def test_a_step_that_serves_several_clients_cannot_ask_for_one(local):
    with pytest.raises(SetupError, match=r"current_visit\(\).client"):
        federation(ByClient(), local=local).fit(1)


def test_a_run_cannot_go_past_the_length_that_its_module_read(tmp_path):
    federation(Timed(), local={"count": "run"}, output=tmp_path).fit(1)
    with pytest.raises(SetupError, match=r"larger local\.schedule_rounds"):
        federation(Timed(), local={"count": "run"}, output=tmp_path).fit(2)


class TwoOptimisers(Net):
    def __init__(self, interval=None):
        super().__init__()
        self.automatic_optimization, self.interval = False, interval

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step()
        if self.interval:
            self.lr_schedulers().step()
        self.log("batches", 1.0, reduce_fx="sum")

    def configure_optimizers(self):
        both = [torch.optim.SGD(part.parameters(), 0.1) for part in (self.body, self.head)]
        config = {"scheduler": lr_scheduler.ExponentialLR(both[0], 0.9), "interval": self.interval}
        return both, [config] if self.interval else []


def test_a_step_counts_once_however_many_optimisers_take_it():
    local = {"loop": "lightning", "steps": 4, "schedule": "linear"}
    row = federation(TwoOptimisers(), local=local).fit(1).metrics.iloc[1]
    assert row["train/batches"] == 4
    assert row["train/lr"] == pytest.approx(0.1 * (1 + 0.75 + 0.5 + 0.25) / 4)


def test_a_scheduler_that_is_stepped_by_hand_is_advanced_by_its_interval():
    assert_same(
        federated_fit(TwoOptimisers("step"), rounds=2, count="run"), plain_fit(TwoOptimisers("step"), 2)
    )
    with pytest.raises(SetupError, match="not once per epoch"):
        federated_fit(TwoOptimisers("epoch"), rounds=2, count="run")


class Plateau(Net):
    def __init__(self, monitor):
        super().__init__()
        self.monitor, self.mean = monitor, MeanMetric()

    def training_step(self, batch, batch_idx):
        self.mean(loss := super().training_step(batch, batch_idx))
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log(self.monitor, 1.0)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": self.monitor}


def test_a_plateau_scheduler_sees_a_logged_metric_object():
    assert_same(federated_fit(Plateau("mean"), epochs=4), plain_fit(Plateau("mean"), 4))


class Resetting(Net):
    def __init__(self, late):
        super().__init__()
        self.mean, self.late = MeanMetric(), late

    def training_step(self, batch, batch_idx):
        self.mean(batch[0][:, 0])
        if not self.late:
            self.log("mean", self.mean)
        return super().training_step(batch, batch_idx)

    def on_train_epoch_end(self):
        if self.late:
            self.log("mean", self.mean)
        self.mean.reset()


@pytest.mark.parametrize("loop", ["lightning", "lean"])
@pytest.mark.parametrize("late", [False, True])
def test_a_metric_that_the_module_resets_is_logged_as_it_was_before(loop, late):
    metrics = federation(Resetting(late), [12], local={"loop": loop, "epochs": 2}).fit(1).metrics
    assert metrics["train/mean"][1] == pytest.approx(points(12).tensors[0][:, 0].mean().item())


CALLBACKS = lightning.pytorch.callbacks


class Bringing(Net):
    def __init__(self, callback):
        super().__init__()
        self.callback = callback

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch, 0))

    def configure_callbacks(self):
        return self.callback


class FixedCycle(Net):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": lr_scheduler.OneCycleLR(optimizer, 0.3, 8), "interval": "step"}]


@pytest.mark.parametrize(
    ("model", "local", "message"),
    [
        (Plateau("val_loss"), {}, "run no validation"),
        (Plateau("mean"), {"count": "run"}, "keep_optimizer"),
        (FixedCycle(), {"epochs": 2}, "lasts for 8 steps, and would have to take 10"),
        (FixedCycle(), {"keep_optimizer": True}, "would have to take 15"),
        (
            Net(),
            {"callbacks": [lightning.pytorch.callbacks.ModelCheckpoint()]},
            "ModelCheckpoint cannot work",
        ),
        (Net(), {"callbacks": [lightning.pytorch.callbacks.EarlyStopping("val_loss")]}, "run no validation"),
        (Net(), {"callbacks": [CALLBACKS.StochasticWeightAveraging(0.1)], "count": "run"}, "begins anew"),
        (Older(), {"callbacks": [lightning.Callback()]}, "from one package"),
        (Net(), {"callbacks": [flight.Callback()]}, "go in Federation"),
        (Net(), {"callbacks": [lightning.Callback()], "loop": "lean"}, "needs a Trainer"),
    ],
)
def test_what_cannot_work_in_visits_is_refused_before_training(model, local, message):
    with pytest.raises(SetupError, match=message):
        federation(model, local={"loop": "auto", **local}).check(3)


@pytest.mark.filterwarnings("ignore:.*run no validation")
@pytest.mark.parametrize(
    ("model", "local", "message"),
    [
        (Bringing(CALLBACKS.EarlyStopping("val_loss")), {}, "run no validation"),
        (Bringing([CALLBACKS.LearningRateMonitor()]), {}, "LearningRateMonitor cannot work"),
        (Bringing(CALLBACKS.BackboneFinetuning()), {"count": "run"}, "begins anew in each visit"),
    ],
)
def test_a_modules_own_callback_that_cannot_work_is_refused(model, local, message):
    with pytest.raises(SetupError, match=message):
        federation(model, local={"loop": "auto", **local}).fit(1)


def test_a_monitor_that_training_does_not_log_is_explained():
    with pytest.raises(SetupError, match=r"loss/held_out.*run no validation"):
        federated_fit(Plateau("loss/held_out"))
    with pytest.raises(SetupError, match=r"loss/held_out.*run no validation"):
        federated_fit(Net(), callbacks=[CALLBACKS.EarlyStopping("loss/held_out")])


def test_a_value_loss_is_no_validation_loss():
    class Critic(Net):
        def on_train_epoch_end(self):
            self.log("value_loss", 1.0)

    stopped = federated_fit(Critic(), epochs=5, callbacks=[CALLBACKS.EarlyStopping("value_loss", patience=1)])
    assert_same(stopped, plain_fit(Critic(), 2))


class Thawed(Net):
    def __init__(self, when):
        super().__init__()
        self.body.requires_grad_(False)
        self.when = when

    def on_train_epoch_start(self):
        if self.when(self.current_epoch, 1):
            self.body.requires_grad_(True)


def test_a_layer_that_is_thawed_in_one_epoch_only_is_named(recwarn):
    assert_same(federated_fit(Thawed(operator.ge), 4, count="run"), plain_fit(Thawed(operator.ge), 4))
    assert not [each for each in recwarn if "frozen again" in str(each.message)]
    with pytest.warns(UserWarning, match="thawed body.0.weight in round 2, and it is frozen again"):
        federated_fit(Thawed(operator.eq), 4, count="run")


@pytest.mark.parametrize("local", [{"schedule": "linear"}, {"keep_optimizer": True}], ids=str)
def test_parameter_groups_that_are_added_on_the_way_are_explained(local):
    class Tuned(Net):
        backbone = property(lambda self: self.body)

        def configure_optimizers(self):
            return torch.optim.SGD(self.head.parameters(), lr=0.1)

    with pytest.raises(SetupError, match="gains parameter groups"):
        federated_fit(Tuned(), 2, epochs=2, callbacks=[CALLBACKS.BackboneFinetuning(1)], **local)


def test_a_run_that_counts_over_its_rounds_keeps_their_number(tmp_path):
    federation(local={"count": "run", "schedule_rounds": 3}, output=tmp_path).fit(1)
    with pytest.raises(SetupError, match="began with 3"):
        federation(local={"count": "run", "schedule_rounds": 9}, output=tmp_path).fit(2)


class Counting(lightning.Callback):
    batches = 0

    def on_train_batch_end(self, trainer, pl_module, *_):
        self.batches += 1
        pl_module.log("batches", float(self.batches), reduce_fx="max")


def test_lightnings_callbacks_are_fresh_for_each_visit():
    callback = Counting()
    metrics = federation(local={"loop": "auto", "callbacks": [callback]}).fit(2).metrics
    assert [metrics[f"client/{client}/train/batches"][2] for client in range(3)] == [3, 5, 2]
    assert callback.batches == 0


class BuiltLate(Net):
    def __init__(self, again=False):
        super().__init__()
        self.head, self.again = None, again

    def configure_model(self):
        if self.head is None or self.again:
            self.head = nn.Linear(6, 3)
            nn.init.zeros_(self.head.weight), nn.init.zeros_(self.head.bias)


def test_layers_may_be_built_in_configure_model_but_only_once():
    assert_same(federated_fit(BuiltLate(), rounds=2), plain_fit(BuiltLate(), 2))
    with pytest.raises(SetupError, match=r"makes head.weight in a hook"):
        federated_fit(BuiltLate(again=True))


@pytest.mark.parametrize("asks", [False, True])
def test_a_configure_model_that_makes_no_layer_runs_once_in_a_visit(asks):
    class Halved(Net):
        def configure_model(self):
            self.lr /= 1 + (self.trainer.world_size if asks else 1)

    assert_same(federated_fit(Halved()), plain_fit(Halved(), 1))


class Initialising(Net):
    def on_fit_start(self):
        nn.init.zeros_(self.head.bias)


class Twice(Net):
    def on_train_batch_end(self, *_):
        self.log_dict({"gap": 1.0, "train_gap": 3.0})

    def test_step(self, batch):
        self.log_dict({"val_gap": 1.0, "test_gap": 3.0})


def test_two_names_that_become_one_key_are_named(recwarn):
    federation(Twice(), test_data=points(5, 9)).fit(2)
    told = [str(each.message).split(".")[0] for each in recwarn if "one number" in str(each.message)]
    assert told == [
        f"The module logs both {pair}" for pair in ("'test_gap' and 'val_gap'", "'gap' and 'train_gap'")
    ]


class Pictures(Net):
    def on_train_end(self):
        if self.logger:
            self.logger.experiment.add_image("weights", self.head.weight)


class OwnLoader(Net):
    def train_dataloader(self):
        return DataLoader(DATA)


def with_body_in_eval_mode(frozen):
    model = Net(norm=True)
    model.body[1].eval().requires_grad_(not frozen)
    return model


@pytest.mark.parametrize(
    ("model", "local", "message"),
    [
        (with_body_in_eval_mode(frozen=False), {}, r"has body.1 in eval mode.*\.train\(\)"),
        (with_body_in_eval_mode(frozen=True), {}, None),
        (Pictures(), {}, "self.logger, which is None"),
        (Bringing(CALLBACKS.ModelCheckpoint(save_top_k=0)), {}, "Bringing's ModelCheckpoint cannot work"),
        (Initialising(), {}, "changes head.bias before its first batch"),
        (OwnLoader(), {}, "train_dataloader goes unused"),
        (Timed(), {}, 'current_epoch, which is always 0.*count="run"'),
        (Timed(), {"epochs": 2}, None),
        (Timed(), {"count": "run"}, None),
        (Chosen(None, "step"), {}, "StepLR never changes the rate"),
        (Chosen(None, "step"), {"keep_optimizer": True}, None),
    ],
)
def test_what_is_probably_not_meant_gets_one_warning(model, local, message):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        federation(model, local={"loop": "auto", **local}).fit(2)
    told = [str(each.message) for each in caught if each.category is UserWarning]
    assert len(told) == bool(message), told
    assert not message or re.search(message, told[0])
