import pytest
import torch

from flight.aggregators.atc.contrast import contrastive_loss, partners
from flight.aggregators.atc.probe import blend
from tests.references import cases


@cases("atc", "contrastive_loss")
def test_partners_loss_and_gradient_are_the_authors(case):
    settings, expected = case["settings"], case["expected"]
    near, far = partners(case["ranking"], settings["k"], settings["contrast_cap"], case["ranking"])
    assert (near, sorted(far)) == (expected["positive_clients"], expected["negative_clients"])
    assert (not near) == expected["term_skipped"]
    if near:
        live = torch.tensor(case["live_representations"], requires_grad=True)
        reports = torch.tensor(case["reported_representations"], requires_grad=True)
        loss = contrastive_loss(live, reports[near].mean(dim=0), reports[far], settings["temperature"])
        loss.backward()
        assert loss.item() == pytest.approx(expected["loss"], abs=1e-5)
        gradient = torch.tensor(expected["gradient_wrt_live_representations"])
        torch.testing.assert_close(live.grad, gradient, atol=1e-5, rtol=0)
        assert reports.grad is None


def test_a_low_temperature_does_not_overflow():
    live = torch.tensor([[1.0, 0.0]], requires_grad=True)
    loss = contrastive_loss(live, torch.tensor([[0.0, 1.0]]), torch.tensor([[[1.0, 0.0]]]), 0.001)
    loss.backward()
    assert loss.item() == pytest.approx(1000)
    assert live.grad[0].tolist() == pytest.approx([0, -1000])


def test_absent_clients_are_neither_partners_nor_replaced_from_outside_the_circle():
    assert partners([7, 2, 5, 9, 0, 4], k=3, cap=1, present={7, 5, 9, 0}) == ([5], [0])
    assert partners([7, 2, 5], k=2, cap=9, present={7, 5}) == ([], [5])


def test_a_blend_favours_each_items_primary_client_and_pads_with_zeros():
    sources = [torch.full((2, length, 1), value) for length, value in [(1, 4.0), (2, 40.0), (1, 400.0)]]
    blended = blend(iter(sources), torch.tensor([0, 1]), clients=3, share=0.5)
    assert blended[..., 0].tolist() == [[2 + 10 + 100, 10], [1 + 20 + 100, 20]]
