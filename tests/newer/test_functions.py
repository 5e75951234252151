"""The newer methods' mathematics, against their authors' code and at its edges."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from flight import SetupError, functional
from flight.models.orchestra.clustering import local_centroids
from tests.references import cases
from tests.scripted import close, vector

every_case = cases("newer_methods")


def called(case, kind=torch.float64, **changed):
    inputs = {name: vector(value).to(kind).requires_grad_() for name, value in case["inputs"].items()}
    return inputs, getattr(functional, case["kind"])(**{**inputs, **changed}, **case["options"])


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@every_case
def test_values_and_gradients_are_the_authors(case):
    state, tolerance = torch.get_rng_state(), case.get("tolerance", 1e-5)
    inputs, result = called(case)
    close(result, case.get("loss", case.get("output")), tolerance)
    for name, expected in case.get("gradients", {}).items():
        (gradient,) = torch.autograd.grad(result, inputs[name], retain_graph=True, materialize_grads=True)
        close(gradient, expected, tolerance)
    assert all(torch.equal(inputs[name], vector(value)) for name, value in case["inputs"].items())
    assert torch.equal(torch.get_rng_state(), state)


@every_case
def test_half_precision_and_autocast_compute_in_float32(case):
    with torch.autocast("cpu", torch.bfloat16):
        inputs, result = called(case, torch.bfloat16)
    _, expected = called(case, **{name: value.float() for name, value in inputs.items()})
    assert result.dtype == torch.float32
    assert torch.equal(result, expected)


@every_case
def test_a_wrong_shape_is_named(case):
    for name, value in case["inputs"].items():
        with pytest.raises(SetupError, match=case["kind"]):
            called(case, **{name: vector(value).flatten()})


def test_fedsc_at_alpha_one_keeps_each_images_pair_with_itself():
    z1, z2 = normal(5, 3) / 9, normal(5, 3, seed=1) / 9  # too short to be clipped
    rows = torch.cat([z1, z2])
    expected = (rows @ rows.T).square().mean() - 2 * (z1 * z2).sum(dim=1).mean()
    close(functional.fedsc_loss(z1, z2, normal(3, 3), 1.0), expected)


def test_fedx_has_finite_gradients_where_probabilities_underflow():
    inputs = [normal(6, 3, seed=seed).float().requires_grad_() for seed in range(7)]
    functional.fedx_loss(*inputs, temperature=0.002, target_temperature=0.002).backward()
    assert all(each.grad.isfinite().all() and each.grad.any() for each in inputs[:5])


def test_equal_rows_and_rows_on_their_anchors_have_finite_gradients():
    z = torch.ones(4, 3, requires_grad=True)
    anchors = torch.stack([z[0], -z[0]]).detach()
    for loss in (
        functional.align_uniform_loss(z, z),
        functional.ssd_separation_loss(z, torch.eye(3)[:, :1], scale=1.0),
        functional.fedu2_loss(z, anchors, normal(4, 3).float(), normal(2, 6, 3).float()),
    ):
        assert torch.autograd.grad(loss, z)[0].isfinite().all()


def test_fedu2s_term_is_a_sum_over_anchors_divided_by_six_whatever_the_slices():
    z, anchors, samples, directions = (
        normal(4, 3),
        normal(2, 3, seed=1),
        normal(4, 3, seed=2),
        normal(2, 5, 3),
    )
    once = functional.fedu2_loss(z, anchors, samples, directions)
    close(functional.fedu2_loss(z, anchors.repeat(3, 1), samples, directions.repeat(3, 2, 1)), 3 * once)


def test_sinkhorn_fills_even_a_cluster_that_fits_no_point():
    scores = torch.tensor([[0.1, 0.0, -50.0]] * 4 + [[0.0, 0.1, -50.0]] * 2)
    shares = functional.sinkhorn(scores)
    close(shares.sum(dim=1), [1.0] * 6, 1e-5)
    close(shares.sum(dim=0), [2.0] * 3, 0.02)


@pytest.mark.parametrize("off", [torch.no_grad, torch.inference_mode])
def test_the_servers_clustering_works_with_autograd_off(off):
    points, start = F.normalize(normal(9, 3)), normal(3, 3, seed=1)
    expected = functional.orchestra_centroids(points, start, steps=5)
    with off():
        assert torch.equal(functional.orchestra_centroids(points.clone(), start.clone(), steps=5), expected)
    assert not expected.requires_grad


def test_a_client_finds_two_clusters_and_never_more_centroids_than_rows():
    rows = F.normalize(torch.eye(3)[:2].repeat_interleave(4, dim=0) + normal(8, 3) / 20)
    found = local_centroids(rows, 2, np.random.default_rng(0))
    close(found[found[:, 1].argsort()], F.normalize(rows.view(2, 4, 3).mean(dim=1)))
    assert [len(local_centroids(rows[:count], 5, np.random.default_rng(0))) for count in (0, 1, 3)] == [
        0,
        1,
        3,
    ]


@pytest.mark.parametrize(
    ("deltas", "nearest"),
    [
        ([[3, 4]], [0.6, 0.8]),
        ([[100, 0], [0, 0.01]], [0.5, 0.5]),
        ([[1, 0], [0, 1], [1, 1]], [0.5, 0.5]),  # the third client's best share is 0
        ([[2, 0], [0, 0], [5, 0], [0, 1]], [0.5, 0.5]),
        ([[1, 2], [-1, -2]], [0, 0]),
        ([[0, 0], [0, 0]], [0, 0]),
    ],
)
def test_fedu2_steps_to_the_nearest_point_of_the_directions_hull(deltas, nearest):
    close(functional.fedu2_step(vector(deltas), server_lr=0.5), nearest, 1e-7)


@pytest.mark.parametrize(
    ("clients", "width", "drift"), [(5, 50, 0), (40, 6, 1.5), (60, 200, 0.3), (8, 9, 1e4)]
)
def test_no_direction_has_a_smaller_product_with_fedu2s_step_than_the_step_itself(clients, width, drift):
    for seed in range(10):
        deltas = normal(clients, width, seed=seed) + drift
        v = functional.fedu2_step(deltas, server_lr=0.5)
        close((F.normalize(deltas) @ v).min(), v @ v, 1e-12)


def test_fedu2s_step_refuses_what_is_not_finite():
    with pytest.raises(SetupError, match="NaN"):
        functional.fedu2_step(vector([[1, 0], [0, torch.nan]]))
