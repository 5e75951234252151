import pytest
import torch

from flight import ClientRule, SetupError
from flight.aggregators import FedDyn
from flight.core.codec import tensors_in
from flight.data import Augment
from flight.models import BYOL, Backbone, MoCo
from flight.rules import FedEMA
from tests.tiny import Net, assert_same, copied, encoder_model, federation, images, needs_gpu, outcome, stored

pytestmark = needs_gpu


def byol(**options):
    options = {"rules": [FedEMA()], "knn_data": (images(20, 8), images(9, 9)), **options}
    return federation(encoder_model(), [16, 12], images, accelerator="cuda", **options)


def test_the_gpu_agrees_with_the_cpu():
    cpu, gpu = (
        federation(aggregator=FedDyn(alpha=0.1), accelerator=kind).fit(3).model for kind in ("cpu", "cuda")
    )
    torch.testing.assert_close(copied(cpu), copied(gpu), atol=1e-4, rtol=0)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_loops_restarts_and_workers_give_the_same_bits(precision, tmp_path):
    straight = outcome(byol(precision=precision).fit(2))
    byol(precision=precision, output=tmp_path).fit(1)
    for options in ({"output": tmp_path}, {"local": {"loop": "lightning"}}, {"workers": 2}):
        assert_same(outcome(byol(precision=precision, **options).fit(2)), straight)


def test_no_step_waits_for_the_device():
    class Strict(ClientRule):
        def adjust_gradients(self, model, visit):
            torch.cuda.set_sync_debug_mode("error")
            visit.state["steps"] = visit.state.get("steps", 0) + 1

        def on_send(self, model, visit):
            torch.cuda.set_sync_debug_mode("default")
            visit.log("steps", visit.state["steps"])

    try:
        assert byol(rules=[Strict()], deterministic=False).fit(1).metrics["client/0/steps"][1] == 4
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_fp16_learns_under_the_trainer():
    local = {"loop": "lightning", "epochs": 5}
    losses = (
        federation(Net(), local=local, accelerator="cuda", precision="16-mixed").fit(5).metrics["train/loss"]
    )
    assert losses[5] < losses[1]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("kind", [BYOL, MoCo])
def test_a_resnet_is_replayed_to_the_trainers_bits(kind, precision):
    def run(loop):
        torch.manual_seed(0)
        model = kind(Backbone("resnet18", channels=1, size=8), augment=Augment(), hidden=64, out=32)
        local = {"loop": loop, "batch_size": 16, "epochs": 2, "schedule": "cosine", "clip_norm": 5.0}
        return federation(model, [48, 32, 64], images, local, accelerator="cuda", precision=precision).fit(2)

    assert_same(outcome(run("graph")), outcome(run("lightning")))


def test_a_compiled_step_is_replayed_to_the_same_bits():
    lean, graph = (byol(local={"loop": loop, "compile": True}).fit(2) for loop in ("lean", "graph"))
    assert_same(outcome(graph), outcome(lean))


def test_replays_pass_their_check_without_deterministic_kernels():
    loose, exact = (byol(local={"loop": "graph"}, deterministic=flag).fit(1) for flag in (False, True))
    torch.testing.assert_close(copied(loose.model), copied(exact.model), atol=0.01, rtol=0.01)


@pytest.mark.parametrize("share", [0.2, 0])
def test_state_stays_on_the_device_within_its_budget(share, tmp_path, monkeypatch):
    monkeypatch.setattr("flight.server.fitting.STATE_SHARE", share)
    store = byol(output=tmp_path).fit(2)._run.store
    assert {tensor.is_cuda for tensor in tensors_in(store.held(0))} == {share > 0}
    assert_same(store.get(0), stored(tmp_path)["clients"]["0.own"])


def test_a_step_that_reads_a_value_is_refused():
    class Reading(Net):
        fastest_loop = "graph"

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * batch[0].abs().max().item()

    with pytest.raises(SetupError, match="cannot be replayed"):
        federation(Reading(), local={"loop": "graph"}, accelerator="cuda").fit(1)
    assert federation(Net(dropout=0.5), accelerator="cuda").fit(1).metrics["train/loss"][1] > 0
