import math
import statistics

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from flight import SetupError
from flight.aggregators.robust.bulyan import bulyan
from flight.aggregators.robust.krum import krum_scores, multi_krum
from flight.aggregators.robust.order import _sorted, mean_around_median, median, trimmed_mean
from flight.core.distances import squared_distances
from tests.references import cases

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def by_the_book(rows, f):
    """The paper's rule on lists of whole numbers, where every tie is exact."""
    left, chosen = list(range(len(rows))), []

    def score(i):
        others = [sum((a - b) ** 2 for a, b in zip(rows[i], rows[j], strict=True)) for j in left if j != i]
        return sum(sorted(others)[: max(1, len(left) - f - 2)])

    for _ in range(len(rows) - 2 * f):
        chosen.append(min(left, key=score))
        left.remove(chosen[-1])
    result = []
    for column in zip(*(rows[i] for i in sorted(chosen)), strict=True):
        centre = statistics.median(column)
        result.append(statistics.fmean(sorted(column, key=lambda x: abs(x - centre))[: len(rows) - 4 * f]))
    return result, chosen


@cases("bulyan", "aggregate")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-5)])
def test_every_rule_gives_the_reference_values(case, dtype, tolerance):
    updates, f = torch.tensor(case["updates"], dtype=dtype), case["f"]

    def check(actual, expected):
        torch.testing.assert_close(actual, torch.tensor(expected, dtype=dtype), atol=tolerance, rtol=0)

    for variant in ("paper", "fedml"):
        aggregate, selected = bulyan(updates, f, variant)
        check(aggregate, case[f"bulyan_{variant}"]["aggregate"])
        assert sorted(selected) == case[f"bulyan_{variant}"]["selected_sorted"]
    assert bulyan(updates, f)[1] == case["bulyan_paper"]["selected_in_order"]
    scores = krum_scores(squared_distances(updates), len(updates) - f - 2)
    assert scores.tolist() == pytest.approx(case["krum"]["scores"], rel=tolerance)
    assert multi_krum(updates, f, 1)[1] == [case["krum"]["selected"]]
    aggregate, selected = multi_krum(updates, f, case["multi_krum"]["keep"])
    check(aggregate, case["multi_krum"]["aggregate"])
    assert sorted(selected) == case["multi_krum"]["selected_sorted"]
    check(median(updates), case["median"])
    check(trimmed_mean(updates, f), case["trimmed_mean"])


@seeded
@given(f=st.integers(0, 3), extra=st.integers(0, 3), seed=st.integers(0, 2**31))
def test_ties_in_selection_and_in_coordinates_go_to_the_lowest_row(f, extra, seed):
    rows = (2 * noise(4 * f + 3 + extra, 6, seed=seed)).round()
    expected, chosen = by_the_book(rows.long().tolist(), f)
    aggregate, selected = bulyan(rows.double(), f)
    assert selected == chosen
    assert aggregate.tolist() == pytest.approx(expected, abs=1e-12)


@seeded
@given(data=st.data(), f=st.integers(1, 3), extra=st.integers(0, 3), seed=st.integers(0, 2**31))
def test_faulty_rows_cannot_move_bulyan_far_from_the_honest_range(data, f, extra, seed):
    honest = noise(3 * f + 3 + extra, 3, seed=seed).double()
    value = st.one_of(st.floats(-4, 4), st.floats())
    faulty = data.draw(st.lists(st.lists(value, min_size=3, max_size=3), min_size=f, max_size=f))
    order = data.draw(st.permutations(range(len(honest) + f)))
    updates = torch.cat([honest, torch.tensor(faulty, dtype=torch.float64)])[order]
    aggregate, selected = bulyan(updates, f, data.draw(st.sampled_from(["paper", "fedml"])))
    low, high = honest.aminmax(dim=0)
    centre = torch.tensor([statistics.median(c) for c in updates[selected].T.tolist()], dtype=torch.float64)
    assert ((low <= centre) & (centre <= high)).all()
    assert ((aggregate - centre).abs() <= high - low + 1e-12).all()


def test_without_faults_bulyan_is_the_mean_and_the_fedml_variant_drops_a_value():
    updates = torch.tensor([[0.0], [1.0], [5.0]])
    assert bulyan(updates, 0)[0].item() == 2.0
    assert bulyan(updates, 0, "fedml")[0].item() == 0.5


def test_bulyan_scores_again_after_each_pick():
    updates = noise(11, 4, seed=1)
    updates[[1, 3]] *= 1000
    _, selected = bulyan(updates, 2)
    assert selected == by_the_book(updates.tolist(), 2)[1]
    assert not {1, 3} & set(selected)
    assert set(selected) != set(multi_krum(updates, 2, keep=7)[1])


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e21, 3e38])
@pytest.mark.parametrize("variant", ["paper", "fedml"])
@pytest.mark.parametrize("f", [1, 2])
def test_one_wild_update_is_left_out_wherever_it_stands(value, variant, f):
    for row in range(4 * f + 3):
        updates = noise(4 * f + 3, 3)
        updates[row, 1] = value
        aggregate, selected = bulyan(updates, f, variant)
        assert row not in selected
        assert aggregate.abs().max() < 3


def test_a_non_finite_update_uses_up_one_fault():
    updates = noise(7, 3)
    updates[2, 0] = math.nan
    aggregate, selected = bulyan(updates, 1)
    assert sorted(selected) == [0, 1, 3, 4, 5, 6]
    torch.testing.assert_close(aggregate, updates[selected].mean(dim=0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_the_result_has_the_type_of_the_updates(dtype):
    updates = noise(7, 5).to(dtype)
    aggregate, _ = bulyan(updates, 1)
    assert aggregate.dtype == dtype
    assert torch.equal(aggregate, bulyan(updates.double(), 1)[0].to(dtype))


@pytest.mark.parametrize("clients", range(1, 35))
def test_columns_are_ordered_as_torch_sorts_them(clients):
    block = (3 * noise(clients, 3000)).round()
    for seed, value in enumerate([math.nan, math.inf, -math.inf], 1):
        block[noise(clients, 3000, seed=seed) > 2] = value
    before = block.clone()
    torch.testing.assert_close(_sorted(block), before.sort(dim=0).values, atol=0, rtol=0, equal_nan=True)
    torch.testing.assert_close(block, before, atol=0, rtol=0, equal_nan=True)


def test_long_updates_give_the_same_as_one_sort_of_everything():
    updates = (100 * noise(9, 70_000)).round().double()
    ordered = updates.sort(dim=0).values
    nearest = (updates - ordered[4]).abs().argsort(dim=0, stable=True)[:5]
    torch.testing.assert_close(mean_around_median(updates, 5), updates.gather(0, nearest).mean(dim=0))
    torch.testing.assert_close(trimmed_mean(updates, 2), ordered[2:7].mean(dim=0))
    assert torch.equal(median(updates), ordered[4])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_same_result_and_keeps_it():
    updates = (100 * noise(11, 70_000)).round()
    expected, chosen = bulyan(updates, 2)
    aggregate, selected = bulyan(updates.cuda(), 2)
    assert selected == chosen
    torch.testing.assert_close(aggregate, expected.cuda())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(6, 2), 1), "needs 7 finite updates and has 6"),
        ((torch.zeros(7, 2), -1), "f=-1"),
        ((torch.zeros(7), 1), "shape"),
        ((torch.zeros(7, 2), 1, "fedm"), "Did you mean fedml"),
    ],
)
def test_impossible_input_is_refused(arguments, message):
    with pytest.raises(SetupError, match=message):
        bulyan(*arguments)
