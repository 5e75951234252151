import pytest
import torch
from torch.optim import SGD, lr_scheduler
from torchmetrics import MeanMetric

from flight import ClientRule, RunError, SetupError
from flight.aggregators import FedDyn, FedProx
from flight.faults import LabelFlip
from flight.models import BYOL, Backbone, MoCo, Optimizer, SimCLR, SimSiam, Supervised
from flight.rules import BYOLUpdate, FedEMA, FedU
from tests.tiny import Net, assert_same, copied, encoder_model, federation, outcome, pictures


def agree(model, local=None, **options):
    real, lean = (
        federation(model, local={"epochs": 2, **(local or {}), "loop": loop}, **options).fit(2)
        for loop in ("lightning", "lean")
    )
    assert_same(outcome(real), outcome(lean))
    assert any(
        not torch.equal(a, b) for a, b in zip(model.parameters(), lean.model.parameters(), strict=True)
    )
    return lean


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (BYOL, {}),
        (BYOL, {"stop_gradient": False}),
        (BYOL, {"ema": False}),
        (BYOL, {"ema": False, "stop_gradient": False}),
        (BYOL, {"predictor": "none"}),
        (SimSiam, {}),
        (SimSiam, {"stop_gradient": False}),
        (SimSiam, {"predictor": "none"}),
        (SimSiam, {"predictor": "none", "stop_gradient": False}),
        (SimCLR, {}),
        (MoCo, {"queue": 10}),
        (MoCo, {"queue": 10, "projector": "mlp"}),
    ],
)
def test_the_lean_loop_gives_the_trainers_bits_for_each_encoder(kind, options):
    agree(encoder_model(kind, **options), sizes=[8, 5], make=pictures)


@pytest.mark.parametrize(
    "rule", [FedEMA(), FedU(0.01), BYOLUpdate("both", "local", aggregate_encoder="target")]
)
def test_the_loops_agree_under_each_update_rule(rule):
    agree(encoder_model(), {"accumulate": 2}, sizes=[12, 5], make=pictures, rules=[rule])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"aggregator": FedDyn(alpha=0.1)},
        {"aggregator": FedProx(mu=0.1)},
        {"callbacks": [LabelFlip(clients=1)]},
    ],
)
def test_the_loops_agree_for_a_classifier_under_each_rule(options):
    model = Supervised(Backbone("cnn", channels=1, size=8, widths=[4]), 3, optimizer=Optimizer("adam", 0.01))
    agree(model, {"clip_norm": 0.1, "keep_optimizer": True}, sizes=[8, 6], make=pictures, **options)


@pytest.mark.parametrize(
    "local",
    [
        {"epochs": None, "steps": 7, "accumulate": 2},
        {"accumulate": 3, "clip_norm": 0.05, "drop_last": False},
        {"schedule": "linear", "warmup": 0.3},
        {"schedule": "exponential", "decay": 0.5, "keep_optimizer": True},
    ],
)
def test_the_loops_agree_under_each_budget(local):
    agree(Net(norm=True, dropout=0.2, momentum=0.9), local, sizes=[14, 20])


def test_the_loops_agree_in_bf16():
    agree(encoder_model(), sizes=[8], make=pictures, precision="bf16-mixed")  # which uses each layer twice
    rough = agree(Net(norm=True), precision="bf16-mixed", aggregator=FedProx(mu=0.1))
    exact = federation(Net(norm=True), local={"epochs": 2}, aggregator=FedProx(mu=0.1)).fit(2)
    assert not torch.equal(rough.model.head.weight, exact.model.head.weight)
    torch.testing.assert_close(rough.model.head.weight, exact.model.head.weight, atol=0.02, rtol=0)


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize(("interval", "frequency"), [("step", 1), ("step", 2), ("epoch", 1), ("epoch", 2)])
def test_the_loops_step_a_modules_own_scheduler_alike(interval, frequency, keep):
    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = SGD(self.parameters(), lr=0.1)
            config = {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": interval}
            return {"optimizer": optimizer, "lr_scheduler": {**config, "frequency": frequency}}

    rates = agree(Scheduled(), {"epochs": None, "steps": 8, "keep_optimizer": keep}, sizes=[12]).metrics[
        "train/lr"
    ]
    assert rates[1] < 0.1
    assert (rates[2] < rates[1]) == keep


def test_the_loops_call_the_hooks_in_the_same_order():
    def noting(name):
        def hook(self, *args):
            calls.append((name, self.global_step, self.current_epoch))
            return args[0] if "transfer" in name else None

        return hook

    names = [
        "on_fit_start",
        "on_train_start",
        "on_train_epoch_start",
        "on_before_batch_transfer",
        "transfer_batch_to_device",
        "on_after_batch_transfer",
        "on_train_batch_start",
        "on_before_zero_grad",
        "on_before_backward",
        "on_after_backward",
        "on_before_optimizer_step",
        "on_train_batch_end",
        "on_train_epoch_end",
        "on_train_end",
        "on_fit_end",
    ]
    model, calls = type("Hooked", (Net,), {name: noting(name) for name in names})(), []
    agree(model, {"accumulate": 2}, sizes=[12])
    assert calls[: len(calls) // 2] == calls[len(calls) // 2 :]
    assert {name for name, *_ in calls} == set(names)


def test_an_optimisers_own_hooks_run_in_both_loops():
    class Clamped(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            optimizer.register_step_post_hook(lambda *_: self.head.bias.data.zero_())
            return optimizer

    assert not agree(Clamped()).model.head.bias.any()


def test_logged_values_and_metrics_are_reduced_over_the_visit():
    class Logging(Net):
        def __init__(self):
            super().__init__()
            self.mean = MeanMetric()

        def training_step(self, batch, batch_idx):
            self.mean.update(batch[0][:, 0])
            self.log("metric", self.mean, on_step=False, on_epoch=True)
            self.log_dict({"train_first": batch[0][:, 0].mean()}, sync_dist=True)
            self.log("seen", float(len(batch[0])), reduce_fx="sum")
            return {"loss": super().training_step(batch, batch_idx)}

    result = agree(Logging(), {"drop_last": False}, sizes=[10, 14])
    row, data = result.metrics.iloc[-1], result._run.plan.data
    for client in (0, 1):
        expected = data[client].tensors[0][:, 0].mean().item()
        assert row[f"client/{client}/train/metric"] == pytest.approx(expected, abs=1e-6)
        assert row[f"client/{client}/train/first"] == pytest.approx(expected, abs=1e-6)
        assert row[f"client/{client}/train/seen"] == 2 * len(data[client])


@pytest.mark.parametrize("loop", ["lightning", "lean"])
def test_a_rules_gradient_equals_a_penalty_in_the_loss_under_accumulation_and_clipping(loop):
    class Penalised(Net):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) + self.head.weight.square().sum()

    class Penalty(ClientRule):
        def adjust_gradients(self, model, visit):
            model.head.weight.grad += 2 * model.head.weight

    options = {"sizes": [16], "local": {"accumulate": 2, "clip_norm": 0.5, "loop": loop}}
    by_rule, by_loss = (
        federation(rules=[Penalty()], **options).fit(2),
        federation(Penalised(), **options).fit(2),
    )
    torch.testing.assert_close(copied(by_rule.model), copied(by_loss.model))


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class OwnBackward(Net):
    def backward(self, loss):
        loss.backward()


class Curious(Net):
    def on_train_start(self):
        self.trainer.callback_metrics.clear()


class Plateau(Net):
    def training_step(self, batch, batch_idx):
        self.log("loss", loss := super().training_step(batch, batch_idx))
        return loss

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return {
            "optimizer": optimizer,
            "lr_scheduler": lr_scheduler.ReduceLROnPlateau(optimizer),
            "monitor": "loss",
        }


@pytest.mark.parametrize(
    ("kind", "need"),
    [
        (Manual, "manual optimisation"),
        (OwnBackward, "its own backward"),
        (Curious, "trainer.callback_metrics"),
        (Plateau, "ReduceLROnPlateau"),
    ],
)
def test_what_the_lean_loop_lacks_is_refused_by_name_and_works_under_the_trainer(kind, need):
    with pytest.raises(SetupError, match=f"{need}.*local.loop=lightning"):
        federation(kind()).fit(1)
    result = federation(kind(), local={"loop": "lightning"}, aggregator=FedProx(mu=0.5)).fit(1)
    assert_same(copied(result.model), copied(federation(aggregator=FedProx(mu=0.5)).fit(1).model))


def test_a_fault_in_the_module_names_the_client_and_the_round():
    class Broken(Net):
        def training_step(self, batch, batch_idx):
            return 1 / 0

    with pytest.raises(RunError, match="Client 0 in round 1 failed with ZeroDivisionError"):
        federation(Broken(), local={"loop": "lightning"}).fit(1)


def test_the_trainer_is_silent_and_ignores_slurm_and_stray_checkpoints(
    monkeypatch, tmp_path, capfd, caplog, recwarn
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("not ours")
    for name, value in {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "job", "PL_GLOBAL_SEED": "7"}.items():
        monkeypatch.setenv(name, value)
    agree(Net(dropout=0.3))
    assert (*capfd.readouterr(), caplog.text, recwarn.list) == ("", "", "", [])
    assert [path.name for path in tmp_path.iterdir()] == ["hpc_ckpt_1.ckpt"]


@pytest.mark.parametrize("kind", [Supervised, type("Undeclared", (Supervised,), {})])
def test_compiled_parts_are_traced_once_and_not_for_each_visit(kind, monkeypatch):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    graphs, original = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: original(function, backend=backend))
    model = kind(Backbone("mlp", channels=1, size=8, widths=[4]), 3)
    result = federation(model, [8] * 3, pictures, local={"compile": True}).fit(3)
    assert 1 <= len(graphs) <= 2
    torch.testing.assert_close(
        copied(result.model), copied(federation(model, [8] * 3, pictures).fit(3).model)
    )


def test_the_loss_and_the_augmentation_compile_whole_for_all_lanes_and_leave_short_batches_alone(monkeypatch):
    def backend(graph, inputs):
        graphs.append({getattr(node.target, "__name__", node.target) for node in graph.graph.nodes})
        return graph.forward

    graphs, original = [], torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function: original(function, backend=backend, fullgraph=True)
    )
    local = {"compile": True, "drop_last": False}
    lean, graph = (
        federation(encoder_model(), [10, 7, 8], pictures, local | loop).fit(2)
        for loop in ({}, {"loop": "graph", "lanes": 3})
    )
    assert [("rand" in names, "batch_norm" in names) for names in graphs] == [(True, False), (False, True)]
    assert_same(outcome(graph), outcome(lean))
