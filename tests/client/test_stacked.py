"""A stack equals the lean loop up to rounding, which float64 makes negligible."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Subset, TensorDataset
from torchmetrics import MeanMetric

from flight import ClientRule, LocalTraining, SetupError
from flight.aggregators import FedDyn, FedProx, Local, Median
from flight.client.snapshot import Snapshot
from flight.data import Augment
from flight.faults import LabelFlip, SignFlip
from flight.models import BYOL, Backbone, MoCo, Optimizer, SimCLR, SimSiam, Supervised
from flight.rules import FedEMA
from tests.tiny import (
    DEVICES,
    Net,
    Spy,
    assert_same,
    copied,
    encoder_model,
    federation,
    images,
    pictures,
    points,
    stored,
    untimed,
)

SIZES = (12, 22, 3, 12, 9, 22, 16)


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


def doubles(size, seed):
    x, y = points(size, seed).tensors
    return TensorDataset(x.double(), y)


class Logging(Net):
    classes = 3

    def __init__(self, optimizer=torch.optim.SGD, **options):
        super().__init__(norm=True)
        self.double()
        self.body[0].bias = None  # its gradient is mere rounding, which Adam would turn into whole steps
        self.unused = nn.Parameter(torch.ones(2, dtype=torch.float64))
        self.optimizer, self.options = optimizer, options

    def training_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.log_dict({"accuracy": (logits.argmax(1) == batch[1]).double().mean(), "seven": 7})
        self.log("largest", logits.max(), reduce_fx="max")
        return F.cross_entropy(logits, batch[1])

    def configure_optimizers(self):
        groups = [
            {"params": self.body.parameters(), "lr": 2**-6},
            {"params": [*self.head.parameters(), self.unused]},
        ]
        return self.optimizer(groups, lr=2**-4, **self.options)


def numbers(row):
    return {key: torch.tensor(value).double() for key, value in row.items() if not isinstance(value, str)}


def agree(device, model, local=None, make=doubles, tolerance=1e-9, **options):
    def run(**loop):
        own = {"epochs": 2, "drop_last": False, **(local or {}), **loop}
        result = federation(model, SIZES, make, own, accelerator=device, **options).fit(3)
        return [copied(result.client_model(client)) for client in range(len(SIZES))], untimed(
            result._run.rows
        )

    (lean, rows), (stacked, stacked_rows) = run(), run(stack=4, loop="auto")
    tolerance = max(tolerance, 1e-5) if device == "cuda" else tolerance  # there the rate is float32
    torch.testing.assert_close(stacked, lean, atol=tolerance, rtol=tolerance)
    for row, stacked_row in zip(rows, stacked_rows, strict=True):
        torch.testing.assert_close(
            *map(numbers, (stacked_row, row)), rtol=max(tolerance, 1e-6), atol=tolerance
        )
    assert rows[-1]["train/loss"] != rows[1]["train/loss"]


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
        (torch.optim.Adam, {"weight_decay": 0.1, "amsgrad": True}),
        (torch.optim.AdamW, {}),
    ],
)
@pytest.mark.parametrize("keep", [False, True])
def test_optimisers_on_clients_of_unequal_size(optimizer, options, keep, device):
    agree(device, Logging(optimizer, **options), {"keep_optimizer": keep}, clients_per_round=6)


@pytest.mark.parametrize(
    "local",
    [
        {"clip_norm": 0.1, "schedule": "cosine"},
        {"accumulate": 2, "schedule": "linear", "warmup": 0.2},
        {"epochs": None, "steps": 7, "drop_last": True, "keep_statistics": True},
    ],
)
def test_budgets(local, device):
    agree(device, Logging(momentum=0.5), local)


@pytest.mark.parametrize(
    "options",
    [
        {"aggregator": FedProx(0.5)},
        {"aggregator": FedDyn(0.1), "clients_per_round": 5},
        {"aggregator": FedDyn(0.1, size_weighted=True)},
        {"aggregator": Local()},
        {"callbacks": [LabelFlip([1]), SignFlip([2])]},
        {"make": lambda size, seed: Subset(doubles(30, seed), range(size))},
    ],
)
def test_methods_faults_and_other_data(options, device):
    agree(device, Logging(), {"clip_norm": 1.0}, **options)


def test_a_step_that_reads_its_place_gets_each_clients_own(device):
    class Placed(Logging):
        def training_step(self, batch, batch_idx):
            self.mean = 0.5 * self.mean + batch[0].mean()
            factor = (
                1
                + (batch_idx == 1)
                + self.current_epoch
                + self.global_step / self.trainer.estimated_stepping_batches
            )
            return factor * super().training_step(batch, batch_idx) / 4

    model = Placed()
    model.register_buffer("mean", torch.zeros((), dtype=torch.float64))
    agree(device, model)


def double_pictures(size, seed):
    x, y = pictures(size, seed).tensors
    return TensorDataset(x.double(), y)


@pytest.mark.parametrize("kind", [BYOL, MoCo, SimCLR, SimSiam, Supervised])
def test_built_in_models(kind, device):
    torch.manual_seed(0)
    backbone = Backbone("cnn", channels=1, size=8, widths=[4, 6], mean=[0.5], std=[0.3])
    options = {"classes": 3} if kind is Supervised else {"hidden": 8, "out": 4}
    still = Augment(crop_min=1, flip=0, jitter=0, greyscale=0)
    model = kind(backbone, augment=still, optimizer=Optimizer(lr=2**-7), **options).double()
    agree(device, model, {"drop_last": True}, double_pictures, rules=[FedEMA()] if kind is BYOL else [])


class Padded(Logging):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(5, 4, padding_idx=0).double()

    def forward(self, x):
        return super().forward(x + self.words((x.abs() * 2).long().clamp(max=4)).mean(dim=1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.125)


class OwnRate(Logging):
    def training_step(self, batch, batch_idx):
        self.log("rate", self.trainer.optimizers[0].param_groups[0]["lr"])
        return super().training_step(batch, batch_idx).reshape(1)

    def configure_optimizers(self):
        slowing = 1 + self.body[1].num_batches_tracked.item()
        return torch.optim.SGD(self.parameters(), 1 / self.trainer.estimated_stepping_batches / slowing)


class Listed(Logging):
    def __init__(self):
        super().__init__()
        self._decayed = [parameter for parameter in self.parameters() if parameter.ndim > 1]

    def training_step(self, batch, batch_idx):
        self.log("epoch", self.current_epoch)
        return super().training_step(batch, batch_idx) + sum(p.square().sum() for p in self._decayed)


class Late(Logging):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) + (self.unused.sum() if self.current_epoch else 0)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(
    "model", [Padded(), OwnRate(), Listed(), Late(torch.optim.Adam)], ids=lambda model: type(model).__name__
)
def test_habits_of_ordinary_modules(model, keep, device):
    agree(device, model, {"keep_optimizer": keep and not isinstance(model, OwnRate)})


class Wide(Logging):
    """Its large layer is used twice, on sequences, and in a penalty."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 200), nn.Linear(200, 200), nn.Linear(200, 6)).double()

    def forward(self, x):
        first, wide, last = self.body
        hidden = wide(torch.stack([first(x), first(-x)], dim=1)).relu_().mean(dim=1)
        return self.head(last(wide(hidden))) * (1 + wide.weight.square().mean())


@pytest.mark.parametrize(
    "options", [{"local": {"accumulate": 2}}, {"local": {"clip_norm": 0.5}}, {"aggregator": Median(1)}]
)
def test_large_dense_layers_and_kept_updates_survive_the_reuse_of_memory(options):
    agree("cpu", Wide(), **options)


def test_large_dense_layers_under_adam():
    model = Wide()
    model.optimizer = torch.optim.Adam
    agree("cpu", model, tolerance=1e-6)


def test_a_rule_may_give_the_batches_their_form():
    class Unpacking(ClientRule):
        def on_batch(self, batch, visit):
            return batch["x"], batch["y"]

    def make(size, seed):
        return [{"x": x, "y": y} for x, y in doubles(size, seed)]

    agree("cpu", Logging(), make=make, rules=[Unpacking()])


def test_a_set_that_comes_back_in_another_order_has_not_changed():
    snapshot = Snapshot(numbers := {0, 8})
    numbers.clear()
    numbers.update([8, 0])
    assert snapshot.changed() == []


def test_each_client_draws_its_own_dropout_and_views(device):
    for model, make in ((Net(dropout=0.5), points), (encoder_model(), images)):
        spy, local = Spy(), {"stack": 3, "loop": "auto"}
        same = Subset(make(4, 0), [0, 0, 0, 0])
        federation(model, [4] * 3, lambda *_, same=same: same, local, rules=[spy], accelerator=device).fit(1)
        trained = [next(iter(spy.after[1, client].values())).flatten()[0].item() for client in range(3)]
        assert len(set(trained)) == 3


def test_bits_depend_on_neither_workers_nor_restarts_nor_replays(device, tmp_path):
    def run(name, rounds=4, loop="lean", **options):
        torch.manual_seed(0)
        backbone = Backbone("pfl_cnn", channels=1, size=8)
        model = Supervised(backbone, 3, augment=Augment(), optimizer=Optimizer(lr=0.01))
        local = {"stack": 3, "loop": loop, "schedule": "exponential", "decay": 0.9, "drop_last": False}
        options |= {"aggregator": FedDyn(0.1), "accelerator": device, "output": tmp_path / name}
        federation(model, SIZES, images, local, **options).fit(rounds)
        return stored(tmp_path / name)

    straight = run("straight")
    run("continued", rounds=2)
    assert_same(run("continued"), straight)
    assert_same(run("replayed", loop="graph"), straight)
    assert_same(run("workers", workers=2), straight)


def test_another_stack_size_is_another_run(tmp_path):
    federation(local={"stack": 2}, output=tmp_path).fit(1)
    with pytest.raises(SetupError, match="stack: was 2, now 3"):
        federation(local={"stack": 3}, output=tmp_path).fit(2)


def test_a_client_that_diverges_spoils_no_other(device):
    def make(size, seed):
        data = doubles(size, seed)
        data.tensors[0].mul_(torch.nan if seed == 3 else 1)
        return data

    agree(device, Logging(momentum=0.9), {"clip_norm": 1.0}, make, non_finite="exclude")


def module(**members):
    model = type("Odd", (Net,), members)()
    model.count, model.mean = 0, MeanMetric() if "metric" in members else None
    return model


def counting(self, batch, batch_idx):
    self.count += 1
    return Net.training_step(self, batch, batch_idx)


def measuring(self, batch, batch_idx):
    self.log("mean", self.mean)
    return Net.training_step(self, batch, batch_idx)


def before_step(action):
    def training_step(self, batch, batch_idx):
        extra = action(self, batch_idx)
        return Net.training_step(self, batch, batch_idx) + (extra if isinstance(extra, torch.Tensor) else 0)

    model = module(training_step=training_step)
    model.seen, model.kept = torch.zeros(()), (model.head.bias,)
    return model


class Marking(ClientRule):
    def on_receive(self, model, visit):
        model.count = visit.client


class Freezing(ClientRule):
    def on_receive(self, model, visit):
        model.head.requires_grad_(visit.client > 0)


class Scaling(ClientRule):
    def adjust_gradients(self, model, visit):
        model.head.bias.grad.div_(model.head.bias.grad.norm())


@pytest.mark.parametrize(
    ("model", "rules", "cause"),
    [
        (
            module(training_step=lambda self, batch, _: self(batch[0]).sum() * batch[0].sum().item()),
            [],
            "item",
        ),
        (module(training_step=counting), [], "changes count"),
        (module(training_step=measuring, metric=True), [], "metric object"),
        (module(on_train_epoch_end=lambda self: None), [], "on_train_epoch_end"),
        (module(backward=lambda self, loss: None), [], "its own backward"),
        (module(configure_optimizers=lambda self: torch.optim.Adagrad(self.parameters())), [], "Adagrad"),
        (before_step(lambda self, _: self.seen.add_(1)), [], "no buffer"),
        (before_step(lambda self, _: self.kept[0].sum()), [], "through a tuple"),
        (before_step(lambda self, index: self.global_step and index % 2), [], "now and then"),
        (
            before_step(lambda self, _: self.trainer.optimizers[0].param_groups[0].update(lr=1.5)),
            [],
            "optimiser's lr",
        ),
        (module(on_train_start=lambda self: self.head.bias.register_hook(torch.neg)), [], "gradient hook"),
        (
            module(on_train_start=lambda self: self.trainer.optimizers[0].register_step_post_hook(print)),
            [],
            "hooks",
        ),
        (lambda client: Net(), [], "come from a function"),
        (module(), [Scaling()], "Scaling adjusts"),
        (module(), [Marking()], "changes count"),
        (module(), [Freezing()], "changes requires_grad"),
    ],
)
def test_what_cannot_be_stacked_is_refused_with_the_cause(model, rules, cause):
    with pytest.raises(SetupError, match=f"cannot be stacked: .*{cause}"):
        federation(model, local={"stack": 2}, rules=rules).fit(1)


@pytest.mark.parametrize("other", [{"loop": "lightning"}, {"compile": True}, {"lanes": 2}])
def test_settings_that_exclude_a_stack(other):
    with pytest.raises(SetupError, match="cannot be combined"):
        LocalTraining(stack=2, **other)
