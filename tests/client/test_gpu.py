import pytest
import torch

from flight import ClientRule
from flight.aggregators import FedDyn
from flight.data import ImageSet
from flight.rules import FedEMA
from tests.tiny import Net, assert_same, copied, encoder_model, federation, outcome, pictures

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def images(size, seed):
    pixels, labels = pictures(size, seed).tensors
    return ImageSet((255 * pixels).byte(), labels)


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
