import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.cluster import AgglomerativeClustering

from flight import SetupError
from flight.samplers import dissimilarity
from flight.samplers.clustered import clustered_by_similarity, clustered_by_size
from flight.samplers.dissimilarity import DISTANCES, distances_between, refresh
from flight.samplers.draws import LINKAGE_INPUTS
from tests.references import cases


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-9, rtol=0)


@cases("clustered_sampling", "by_size")
def test_the_matrix_by_size_is_the_reference(case):
    close(clustered_by_size(case["sizes"], case["m"]), case["matrix"])
    close(clustered_by_size(torch.tensor(case["sizes"]).float(), case["m"]), case["matrix"])


@cases("clustered_sampling", "by_similarity")
@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("linkage_input", LINKAGE_INPUTS)
def test_the_matrix_by_similarity_is_the_reference(case, distance, linkage_input):
    updates = torch.tensor(case["last_updates"])
    matrix = clustered_by_similarity(case["sizes"], case["m"], updates, distance, linkage_input=linkage_input)
    close(matrix, case["matrix"])


@cases("clustered_sampling", "distances")
@pytest.mark.parametrize("distance", DISTANCES)
def test_the_distances_are_the_reference(case, distance):
    updates, matrix = torch.tensor(case["last_updates"], dtype=torch.float64), np.zeros((5, 5))
    refresh(matrix, [0, 1, 2], [0, 1, 2], updates.__getitem__, distance)
    close(matrix, case[distance])


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    sizes=st.lists(st.integers(0, 30) | st.integers(0, 10**9), min_size=1, max_size=12).filter(any),
    m=st.integers(1, 15),
    unseen=st.sets(st.integers(0, 11)),
    distance=st.sampled_from(DISTANCES),
    linkage_input=st.sampled_from(LINKAGE_INPUTS),
    seed=st.integers(0, 2**31),
)
def test_both_algorithms_are_unbiased_and_no_noisier_than_multinomial_draws(
    sizes, m, unseen, distance, linkage_input, seed
):
    updates = noise(12, 3, seed=seed)
    updates[list(unseen)] = 0
    shares = np.array(sizes) / sum(sizes)
    by_similarity = clustered_by_similarity(
        sizes, m, updates[: len(sizes)], distance, linkage_input=linkage_input
    )
    for matrix in (clustered_by_size(sizes, m).numpy(), by_similarity.numpy()):
        assert (matrix >= 0).all()
        assert not matrix[:, shares == 0].any()
        close(matrix.sum(axis=1), np.ones(m))
        close(matrix.sum(axis=0), m * shares)
        assert ((matrix * (1 - matrix)).sum(axis=0) / m**2 <= shares * (1 - shares) / m + 1e-12).all()
        assert (1 - (1 - matrix).prod(axis=0) >= 1 - (1 - shares) ** m - 1e-12).all()


@pytest.mark.parametrize(("sizes", "m", "own"), [([60, 10, 10, 10, 10], 2, 1), ([90, 4, 3, 2, 1], 4, 3)])
def test_a_client_with_more_than_its_share_gets_the_first_draws(sizes, m, own):
    matrix = clustered_by_similarity(sizes, m, noise(5, 4))
    assert matrix[:own, 0].tolist() == [1] * own
    close(matrix.mean(dim=0), np.array(sizes) / 100)


def test_without_usable_history_the_matrix_is_that_by_size():
    updates = torch.zeros(4, 3)
    updates[1, 0], updates[2, 2] = math.nan, math.inf
    assert torch.equal(clustered_by_similarity([1, 2, 3, 4], 2, updates), clustered_by_size([1, 2, 3, 4], 2))


def test_clients_without_history_share_a_draw():
    updates = torch.tensor([[1.0, 0.1], [0.0, 0.0], [1.0, 0.0], [0.0, 0.0]])
    assert clustered_by_similarity([5] * 4, 2, updates).tolist() == [[0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5]]


def test_parallel_and_opposite_updates_have_an_angle():
    rows = noise(100, 50)
    assert distances_between(rows, 3 * rows, "angle").diagonal().max() < 1e-6
    assert distances_between(rows, -3 * rows, "angle").diagonal().min() > math.pi - 1e-6


@pytest.mark.filterwarnings("ignore:The symmetric non-negative hollow")
def test_each_linkage_input_groups_as_scikit_learn_does():
    differed = 0
    for seed in range(40):
        points, splits = noise(6, 2, seed=seed).double(), []
        for linkage_input, features in (("distances", points.numpy()), ("rows", cdist(points, points))):
            labels = AgglomerativeClustering(2, linkage="ward").fit_predict(features)
            splits.append((labels == labels[0]).tolist())
            if labels.sum() == 3:  # each half of the tree then fills one draw
                matrix = clustered_by_similarity([1] * 6, 2, points, "l2", linkage_input=linkage_input)
                assert (matrix[0] > 0).tolist() == splits[-1]
        differed += splits[0] != splits[1] and 3 in map(sum, splits)
    assert differed


@pytest.mark.parametrize(
    ("distance", "metric"), [("angle", "cosine"), ("l2", "euclidean"), ("l1", "cityblock")]
)
def test_a_refresh_in_small_tiles_changes_only_the_changed_rows(distance, metric, monkeypatch):
    monkeypatch.setattr(dissimilarity, "_TILE_BYTES", 2 * 4 * 70_000)
    updates, matrix, changed = noise(7, 70_000), np.full((7, 7), -1.0), [1, 4, 5]
    refresh(matrix, changed, range(7), updates.__getitem__, distance)
    expected = cdist(updates.double(), updates.double(), metric)
    expected = np.arccos(1 - expected) if distance == "angle" else expected
    np.fill_diagonal(expected, 0)
    expected[np.ix_([0, 2, 3, 6], [0, 2, 3, 6])] = -1
    np.testing.assert_allclose(matrix, expected, rtol=1e-10)
    assert (matrix == matrix.T).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], 1, noise(2, 3), "L2"), "distance=L2 is unknown"),
        (([1, 2], 0, noise(2, 3)), "m=0"),
        (([1, -2], 1, noise(2, 3)), r"sizes\[1\]=-2"),
        (([0.5, 0.5], 1, noise(2, 3)), r"sizes\[0\]=0.5"),
        (([0, 0], 1, noise(2, 3)), "No client holds"),
        (([1, 2], 1, noise(3, 3)), "one row for each size"),
    ],
)
def test_impossible_input_is_refused(arguments, message):
    with pytest.raises(SetupError, match=message):
        clustered_by_similarity(*arguments)
