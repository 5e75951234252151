import pytest
import torch

from flight.core.columns import column_blocks, mean_of
from flight.core.distances import squared_distances, squared_distances_between


def noise(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def from_differences(rows):
    return (rows.double()[:, None] - rows.double()).square().sum(dim=2)


def test_blocks_cover_long_vectors_once():
    rows = noise(7, 100_001)
    blocks = list(column_blocks(list(rows)))
    assert len(blocks) > 2
    assert torch.equal(torch.cat(blocks, dim=1), rows)
    assert torch.equal(mean_of(rows), rows.double().mean(dim=0).float())


@pytest.mark.parametrize("trouble", ["none", "huge", "nearly equal"])
def test_distances_match_plain_differences(trouble):
    rows = noise(6, 50_000)
    if trouble == "huge":
        rows[2] *= 1e21
    elif trouble == "nearly equal":
        rows = 1e3 + 1e-3 * rows
    expected, distances = from_differences(rows), squared_distances(rows)
    torch.testing.assert_close(distances, expected, rtol=1e-10, atol=0)
    torch.testing.assert_close(squared_distances_between(rows[1:3], rows), expected[1:3], rtol=1e-10, atol=0)
    assert torch.equal(distances, distances.T)


def test_an_overflowing_distance_is_infinite_and_spoils_no_other():
    rows = noise(4, 5, dtype=torch.float64)
    rows[1] = rows[3] = 1e200
    torch.testing.assert_close(squared_distances(rows), from_differences(rows))


def test_equal_vectors_are_equally_far_from_the_rest():
    rows = noise(23, 3000)
    rows[22] = rows[9] = rows[0]
    distances = squared_distances(rows)
    assert torch.equal(distances[0], distances[9])
    assert torch.equal(distances[0], distances[22])
