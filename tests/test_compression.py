import math

import pytest
import torch

from flight import SetupError
from flight.aggregators import FedDyn, Local, Scaffold
from flight.compression import Quantize, TopK
from flight.compression.topk import RESIDUAL
from flight.functional import quantize, top_k
from tests.scripted import Cohorts, Watch, close, last, scripted, sending, vector
from tests.tiny import Net, assert_same, copied, federation


@pytest.mark.parametrize("k", range(0, 44, 3))
def test_top_k_keeps_the_largest_and_of_equal_ones_the_first(k):
    values = torch.randint(-3, 4, (40,), generator=torch.Generator().manual_seed(k)).float()
    kept = sorted(range(40), key=lambda index: -abs(values[index]))[:k]
    assert top_k(values, k).tolist() == [
        value * (index in kept) for index, value in enumerate(values.tolist())
    ]


def test_what_was_sent_and_the_residual_add_up_to_the_accepted_deltas():
    deltas = torch.randn(6, 2, 10, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    deltas[2, 0, 0] = math.nan
    cohorts = [[0, 1], [1], [0, 1], [0], [0, 1], [0]]
    watch = Watch(lambda round: round.run.store.get(0)[RESIDUAL])
    options = {"callbacks": [watch, TopK(0.2)], "sampler": Cohorts(cohorts), "non_finite": "exclude"}
    result = scripted(lambda round, client: {"delta": deltas[round - 1, client]}, 2, [0.0] * 10, 6, **options)
    sent = [updates[0].delta for updates in watch.updates if 0 in updates]
    assert [int(delta.count_nonzero()) for delta in sent] == [2] * 4
    close(sum(sent) + watch.seen[-1], deltas[[0, 3, 4, 5], 0].sum(dim=0))
    assert result.metrics["updates/rejected"][3] == 1


def test_without_error_feedback_nothing_is_kept():
    watch = Watch(lambda round: round.run.store.get(0))
    close(sending([[3.0, 2.0]], rounds=4, callbacks=[TopK(0.5, False), watch]).model.w, [12, 0])
    assert watch.seen == [None] * 4


@pytest.mark.parametrize("local", [{}, {"stack": 2}], ids=str)
def test_sending_everything_is_fedavg(local):
    whole, plain = (federation(callbacks=each, local=local).fit(3) for each in ([TopK(1.0)], []))
    assert_same(copied(whole.model), copied(plain.model))


@pytest.mark.parametrize(("fraction", "k"), [(0.29, 29), (0.299, 29), (1e-9, 1)])
def test_the_count_is_rounded_down_but_is_at_least_one(fraction, k):
    assert sending([[1.0] * 100], callbacks=[TopK(fraction)]).model.w.sum() == k


@pytest.mark.parametrize("bits", [1, 3, 16])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_quantised_values_are_right_on_average_and_within_one_level(bits, dtype):
    values = torch.randn(3, 5, dtype=dtype, generator=torch.Generator().manual_seed(0))
    gap = float(values.max() - values.min()) / (2**bits - 1)
    draws = torch.stack([quantize(values, bits, torch.full((3, 5), (n + 0.5) / 200)) for n in range(200)])
    assert draws.dtype == dtype
    assert (draws - values).abs().max() < gap + 1e-6
    assert len(draws.unique()) <= 2**bits
    close(draws.double().mean(dim=0), values, gap / 200 + 1e-6)


def test_each_tensor_has_its_own_levels_and_each_round_and_client_its_own_draws():
    watch = Watch()
    federation(callbacks=[Quantize(1), watch]).fit(1)
    parts = watch.weights[0].unflatten(watch.updates[0][0].delta).values()
    assert [len(part.unique()) for part in parts] == [2] * 4
    assert len(watch.updates[0][0].delta.unique()) == 8
    sending([[0.0, 1.0, *[0.5] * 40]] * 2, rounds=2, callbacks=[Quantize(1), watch := Watch()])
    assert len({tuple((u.delta > 0.5).tolist()) for updates in watch.updates for u in updates.values()}) == 4


@pytest.mark.parametrize("local", [{}, {"stack": 2}], ids=str)
@pytest.mark.parametrize(
    ("compressor", "cost"), [(TopK(0.1), 6 * 8), (Quantize(3), 9 + 3 + 3 + 3 + 7 + 2 + 6 * 8)]
)
def test_uploads_cost_what_is_sent_and_the_rest_stays_dense(compressor, cost, local):
    """The tensors have 24, 6, 6, 6, 18 and 3 values, and the buffers take 56 bytes."""
    result = federation(Net(norm=True), callbacks=[compressor], local=local).fit(2)
    assert last(result, "bytes/up") == 3 * (cost + 56)
    assert last(result, "bytes/down") == 3 * (4 * 63 + 56)
    assert last(result, "bytes/total") == 6 * (cost + 4 * 63 + 2 * 56)
    assert last(result, "compression/ratio") == pytest.approx(4 * 63 / cost)


@pytest.mark.parametrize("compressor", [TopK(0.5), Quantize(2)])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_delta_that_is_not_finite_is_still_rejected(compressor, bad):
    result = sending([[1.0, 0.0], [5.0, bad]], callbacks=[compressor], non_finite="exclude")
    assert last(result, "updates/rejected_clients") == [1]
    close(result.model.w, [1, 0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TopK(0), "compression.fraction"),
        (lambda: TopK(1.5), "compression.fraction"),
        (lambda: Quantize(17), "compression.bits"),
        (lambda: quantize(vector([1, 2]), 2, vector([0.5])), "one for each value"),
        (lambda: top_k(torch.ones(2, 2), 1), "flatten"),
        (lambda: federation(callbacks=[TopK(), Quantize()]).check(1), "TopK and Quantize cannot be combined"),
        (lambda: federation(callbacks=[TopK()], aggregator=Local()).check(1), "Local"),
        (lambda: federation(callbacks=[TopK()], aggregator=FedDyn()).check(1), "FedDyn"),
        (lambda: federation(callbacks=[Quantize()], aggregator=Scaffold()).check(1), "Scaffold"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(SetupError, match=message):
        make()
