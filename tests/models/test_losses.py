import pytest
import torch
from torch.nn import functional as F

from flight.functional import byol_loss, nt_xent_loss, simsiam_loss
from flight.models.losses import moco_loss, symmetric_loss
from flight.models.moco import KeyQueue
from tests.references import cases
from tests.scripted import close, vector


@cases("ssl_losses")
def test_losses_and_gradients_match_the_reference(case):
    inputs = {name: vector(value).requires_grad_() for name, value in case["inputs"].items()}
    if case["kind"] == "moco":
        queue = KeyQueue(*vector(case["queue_rows_before"]).shape)
        queue.keys, queue.pointer = (
            vector(case["queue_rows_before"]),
            torch.tensor(case["queue_pointer_before"]),
        )
        loss = moco_loss(*inputs.values(), queue.keys, case["temperature"])
        queue.push(torch.cat([inputs["key_view1"], inputs["key_view2"]]))
        close(queue.keys, case["queue_rows_after"])
        assert queue.pointer == case["queue_pointer_after"]
    elif case["kind"] == "nt_xent":
        loss = nt_xent_loss(*inputs.values(), case["temperature"])
    else:
        function = {"byol": byol_loss, "simsiam": simsiam_loss, "symmetric": symmetric_loss}[case["kind"]]
        loss = function(*inputs.values(), stop_gradient=case["stop_gradient"])
    close(loss.detach(), case["loss"])
    loss.backward()
    for name, value in inputs.items():
        expected = case["gradients"][name]
        gradient = torch.zeros_like(value) if value.grad is None else value.grad
        close(gradient, torch.zeros_like(value) if expected is None else expected)


@pytest.mark.parametrize("batch", [2, 7])
def test_nt_xent_uses_the_actual_batch_size(batch):
    same = torch.ones(batch, 3)
    assert nt_xent_loss(same, same, 0.01).item() == pytest.approx(torch.tensor(2.0 * batch - 1).log().item())


def test_the_queue_wraps_round_and_keeps_the_newest_keys():
    queue, keys = KeyQueue(100, 3), F.normalize(torch.randn(167, 3), dim=1)
    for batch in keys.split([32, 7, 128]):
        queue.push(batch)
    assert queue.pointer == 67
    torch.testing.assert_close(queue.keys.roll(-67, dims=0), keys[-100:])
