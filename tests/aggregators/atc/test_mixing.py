import itertools

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from flight.aggregators.atc import atc_mixing
from flight.aggregators.atc.circles import cluster, cosine_distances, rank
from flight.aggregators.atc.mixing import mix_buffers, mix_in_place
from flight.errors import SetupError
from tests.references import cases


def stacked(case, dtype=torch.float32):
    rows = [torch.cat([torch.tensor(t).flatten() for t in update.values()]) for update in case["updates"]]
    return torch.stack(rows).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@cases("atc", "assign_aggregation", "topk_aggregation")
def test_the_matrix_is_the_authors(case, dtype):
    settings = case["settings"]
    matrix = atc_mixing(
        stacked(case, dtype),
        case["sample_sizes"],
        groups=settings.get("num_groups"),
        top_k=settings.get("k_per_client"),
        inside_weight=settings["inside_weight"],
        outside_weight=settings["outside_weight"],
    )
    expected = torch.tensor(case["expected"]["mixing_matrix"], dtype=dtype)
    torch.testing.assert_close(matrix, expected, atol=1e-5, rtol=0)


@cases("atc", "topk_aggregation")
def test_distances_and_circles_are_the_authors(case):
    distances, expected = cosine_distances(stacked(case)), case["expected"]
    np.testing.assert_allclose(distances, expected["cosine_distances"], atol=1e-5)
    pairs = zip(rank(distances), case["settings"]["k_per_client"], strict=True)
    assert [ranking[:k] for ranking, k in pairs] == expected["topk_lists"]


def test_clusters_match_merging_by_hand():
    distances = cosine_distances(torch.randn(9, 5, generator=torch.Generator().manual_seed(0)))
    groups = [[client] for client in range(9)]
    while len(groups) > 1:
        a, b = min(itertools.combinations(groups, 2), key=lambda pair: distances[np.ix_(*pair)].mean())
        groups = sorted([group for group in groups if group not in (a, b)] + [sorted(a + b)])
        assert cluster(distances, len(groups)) == groups


def test_one_client_or_more_groups_than_clients_keep_their_own_updates():
    assert atc_mixing(torch.ones(1, 3), [5], groups=2).tolist() == [[1.0]]
    assert torch.equal(atc_mixing(torch.eye(3), [1, 2, 3], groups=7), torch.eye(3))


def test_equal_updates_still_give_the_number_of_groups_asked_for():
    assert len(cluster(cosine_distances(torch.ones(5, 3)), 3)) == 3


def test_without_groups_or_top_k_everybody_gets_the_weighted_mean():
    assert atc_mixing(torch.eye(2).half(), torch.tensor([1, 3])).tolist() == [[0.25, 0.75]] * 2


def test_a_zero_update_is_at_distance_one_from_all_others():
    updates = torch.tensor([[1.0, 0], [0, 0], [1, 0.1], [0, 0], [-1, 0]])
    distances = cosine_distances(updates)
    assert distances[1].tolist() == [1, 0, 1, 1, 1]
    assert rank(distances)[3] == [3, 0, 1, 2, 4]
    assert cluster(distances, 4) == [[0, 2], [1], [3], [4]]


def test_among_parallel_updates_a_client_comes_first_and_then_the_lowest_id():
    updates = torch.tensor([7.0, 0.3, 1.0, 11.0])[:, None] * torch.tensor([0.1, -0.7, 0.3])
    assert rank(cosine_distances(updates)) == [[0, 1, 2, 3], [1, 0, 2, 3], [2, 0, 1, 3], [3, 0, 1, 2]]
    assert torch.equal(atc_mixing(updates, [1] * 4, top_k=1), torch.eye(4))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_scale_of_updates_does_not_matter(scale):
    updates = torch.tensor([[1.0, 0], [0, 1], [1, 0.1]])
    np.testing.assert_allclose(cosine_distances(updates * scale), cosine_distances(updates), atol=1e-7)


def test_column_blocks_change_nothing():
    updates = torch.randn(4, 150_000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(cosine_distances(updates), cdist(updates, updates, "cosine"), atol=1e-11)
    matrix = atc_mixing(updates, [1, 2, 3, 4], top_k=2)
    expected = matrix @ updates
    mix_in_place(updates, matrix.numpy())
    torch.testing.assert_close(updates, expected)


def test_buffers_are_mixed_by_value_and_constants_stay_exact():
    mask = torch.tensor([-torch.inf, 0.1])
    buffers = [
        {"variance": torch.tensor([variance]), "steps": torch.tensor(steps), "mask": mask}
        for variance, steps in [(1.0, 3), (5.0, 4), (9.0, 8)]
    ]
    mixed = mix_buffers(buffers, np.array([[0.75, 0.25, 0], [0, 1, 0], [0.5, 0, 0.5]]))
    assert [client["variance"].item() for client in mixed] == [2, 5, 5]
    assert [client["steps"].item() for client in mixed] == [4, 4, 8]
    assert all(torch.equal(client["mask"], mask) for client in mixed)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"top_k": [1, 2]}, "2 entries for 3 clients"),
        ({"top_k": [1, 0, 1]}, "top_k=0"),
        ({"top_k": 1.5}, "top_k=1.5"),
        ({"groups": 0}, "groups=0"),
        ({"groups": 2, "top_k": 2}, "groups for Assign or top_k"),
        ({"sizes": [1, 0, 1]}, r"sizes\[1\]=0"),
        ({"sizes": [1, 1]}, "2 sizes for 3"),
        ({"inside_weight": 0}, "inside_weight=0"),
        ({"outside_weight": -1}, "outside_weight=-1"),
        ({"updates": torch.ones(3)}, "shape"),
        ({"updates": torch.tensor([[1.0], [1.0], [torch.nan]])}, "client 2 is not finite"),
        ({"updates": torch.tensor([[1.0], [torch.inf], [0.0]])}, "client 1 is not finite"),
    ],
)
def test_bad_input_is_refused(changes, message):
    with pytest.raises(SetupError, match=message):
        atc_mixing(**{"updates": torch.eye(3), "sizes": [1, 1, 1], **changes})
