import json
import math

import pytest
import torch

from flight import SetupError
from flight.aggregators import Bulyan, Krum, Median, MultiKrum, TrimmedMean
from flight.faults import SignFlip
from flight.samplers import Multinomial
from tests.references import cases
from tests.scripted import Cohorts, Lose, close, last, scripted, sending, vector

RULES = [Bulyan, Krum, MultiKrum, Median, TrimmedMean]
SEVEN = [[1.0], [1.1], [1.3], [1.7], [2.5], [4.1], [7.3]]


@cases("bulyan", "aggregate")
def test_each_aggregator_gives_the_reference_step_whatever_the_sizes(case):
    f, everyone = case["f"], list(range(len(case["updates"])))
    sizes = [2 + 500 * (client in case["faulty_indices"]) + client for client in everyone]
    for aggregator, expected, selected in [
        (Bulyan(f), case["bulyan_paper"]["aggregate"], case["bulyan_paper"]["selected_sorted"]),
        (Bulyan(f, "fedml"), case["bulyan_fedml"]["aggregate"], case["bulyan_fedml"]["selected_sorted"]),
        (Krum(f), case["krum"]["aggregate"], [case["krum"]["selected"]]),
        (MultiKrum(f), case["multi_krum"]["aggregate"], case["multi_krum"]["selected_sorted"]),
        (Median(f), case["median"], everyone),
        (TrimmedMean(f), case["trimmed_mean"], everyone),
    ]:
        result = sending(case["updates"], sizes, aggregator=aggregator)
        close(result.model.w, expected)
        assert last(result, "robust/selected") == selected
        assert last(result, "robust/selected_count") == len(selected)
        assert last(result, "robust/skipped") == 0


@pytest.mark.parametrize("rule", RULES)
def test_buffers_are_medians_and_stay_out_of_distances(rule):
    variances, counters = [-5, 1, 2, 3, 4, 5, 6, 1e30], [10**6, 1, 2, 3, 4, 5, 6, 7]
    deltas = [[3.0], *SEVEN]

    def play(round, client):
        return {"delta": deltas[client], "variance": variances[client], "counter": counters[client]}

    model = scripted(play, 8, [0.0], aggregator=rule(f=1)).model
    assert (model.variance.item(), model.variance.dtype) == (3.5, torch.float32)
    assert (model.counter.item(), model.counter.dtype, model.counter.shape) == (4, torch.int64, ())
    assert torch.equal(model.w, sending(deltas, aggregator=rule(f=1)).model.w)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("spoilt", [{"delta": [math.nan]}, {"delta": [-math.inf]}, {"variance": math.inf}])
def test_a_non_finite_update_is_excluded_and_uses_up_one_fault(rule, spoilt):
    def play(round, client):
        return spoilt if client == 0 else {"delta": SEVEN[client]}

    result = scripted(play, 7, [0.0], aggregator=rule(f=1))
    assert torch.equal(result.model.w, sending(SEVEN[1:], aggregator=rule(f=0)).model.w)
    assert result.model.variance.item() == 1
    assert 0 not in last(result, "robust/selected")


@pytest.mark.parametrize(
    ("rule", "needed"), [(Bulyan, 7), (Krum, 5), (MultiKrum, 5), (Median, 3), (TrimmedMean, 3)]
)
def test_too_few_clients_per_round_are_refused_before_training(rule, needed):
    with pytest.raises(SetupError, match=f"needs {needed} clients.*clients_per_round={needed - 1}"):
        sending([[0.0]] * 100, aggregator=rule(f=1), clients_per_round=needed - 1)


@pytest.mark.parametrize(
    "cause",
    [{"callbacks": [Lose([0, 1])]}, {"callbacks": [Lose(range(7))]}, {"sampler": Multinomial()}],
    ids=["two lost", "all lost", "repeat draws"],
)
def test_a_round_that_falls_short_keeps_the_weights_and_says_so(cause, caplog, tmp_path):
    result = sending(SEVEN, aggregator=Bulyan(f=1), output=tmp_path, **cause)
    assert "Round 1 leaves the weights" in caplog.text
    assert result.model.w.item() == 0
    assert (last(result, "robust/skipped"), last(result, "robust/selected")) == (1, [])
    assert json.loads((tmp_path / "summary.json").read_text())["skipped_rounds"] == 1


def test_the_log_names_clients_not_positions_and_counts_the_faulty():
    deltas, cohort = [[0.0]] * 3 + SEVEN, Cohorts([range(3, 10)])
    faults = [SignFlip([3], scale=100), SignFlip([5], scale=0)]
    result = sending(deltas, aggregator=MultiKrum(f=1), sampler=cohort, callbacks=faults)
    assert last(result, "byzantine/clients") == [3, 5]
    assert last(result, "robust/selected") == [4, 5, 6, 7, 8, 9]
    assert last(result, "robust/selected_faulty") == 1


def test_multi_krum_keeps_as_many_as_asked():
    close(sending(SEVEN, aggregator=MultiKrum(f=1, keep=2)).model.w, vector([1.3 + 1.7]) / 2)
    with pytest.raises(SetupError, match="keep=8 exceeds"):
        sending(SEVEN, aggregator=MultiKrum(f=1, keep=8))


@pytest.mark.parametrize("rule", RULES)
def test_an_absurd_f_is_refused_at_once_with_one_that_fits(rule):
    with pytest.raises(SetupError, match=r"or set aggregator\.f=[123]\."):
        sending(SEVEN, [2] * 7, aggregator=rule(10**15))
