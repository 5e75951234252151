import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import squareform

from flight import Round, SetupError
from flight.aggregators import Bulyan, FedAvg, Local
from flight.samplers import (
    ClusteredBySimilarity,
    ClusteredBySize,
    Multinomial,
    Uniform,
    condensed,
    dissimilarity,
)
from flight.samplers.clustered import clustered_by_similarity
from tests.references import cases
from tests.scripted import Tolerate, Watch, close, last, scripted, sending, vector

WITH_REPLACEMENT = [Multinomial, ClusteredBySize, ClusteredBySimilarity]


def draw(sampler, sizes, m, rounds):
    """The (rounds, clients) weights of a sampler that hears of no updates, and the variance that it logs."""
    plan = SimpleNamespace(seed=0, sizes=sizes, clients=len(sizes), clients_per_round=m, aggregator=FedAvg())
    run, weights = SimpleNamespace(plan=plan, store=None), np.zeros((rounds, len(sizes)))
    sampler.setup(run)
    for number in range(rounds):
        for client, weight in sampler.sample(round := Round(run, number + 1)).items():
            weights[number, client] = weight
    return weights, round.row.get("sampling/weight_variance")


@pytest.mark.parametrize("sampler", [Multinomial(), ClusteredBySize(), Uniform(unbiased=True)], ids=type)
def test_weights_average_to_the_shares_and_vary_as_logged(sampler):
    weights, logged = draw(sampler, [4, 3, 0, 2, 1], 2, rounds=2500)
    assert weights.mean(axis=0) == pytest.approx([0.4, 0.3, 0, 0.2, 0.1], abs=0.025)
    assert not weights[:, 2].any()
    assert weights.var(axis=0).sum() == pytest.approx(logged, rel=0.05)


@cases("clustered_sampling", "by_size")
def test_the_logged_variance_is_the_reference(case):
    for sampler, key in ((ClusteredBySize(), "weight_variance"), (Multinomial(), "md_weight_variance")):
        assert draw(sampler, case["sizes"], case["m"], rounds=1)[1] == pytest.approx(sum(case[key]))


def test_uniform_draws_log_a_variance_only_where_it_is_known():
    weights, logged = draw(Uniform(), [5] * 8, 2, rounds=1)
    assert logged == pytest.approx(((weights - 1 / 8) ** 2).sum())
    assert draw(Uniform(), [1, 2, 3], 2, rounds=1)[1] is None


def test_equal_clients_are_all_distinct_always_by_size_and_in_63_percent_of_multinomial_rounds():
    by_size, multinomial = (draw(kind(), [500] * 100, 10, 600)[0] for kind in (ClusteredBySize, Multinomial))
    assert (by_size.max(axis=1) == 0.1).all()
    assert (multinomial.max(axis=1) == 0.1).mean() == pytest.approx(0.628, abs=0.06)


@pytest.mark.parametrize("kind", WITH_REPLACEMENT)
def test_a_client_drawn_twice_trains_once_and_counts_twice(kind):
    visits, watch = [], Watch(lambda round: dict(round.cohort))

    def play(round, client):
        visits.append((round, client))
        return {"delta": torch.eye(4)[client]}

    scripted(play, [70, 10, 10, 10], [0.0] * 4, rounds=6, sampler=kind(), callbacks=[watch])
    steps = torch.stack([vector([0] * 4), *(weights.flat for weights in watch.weights)]).diff(dim=0)
    assert len(visits) == len(set(visits))
    close(steps, [[cohort.get(client, 0) for client in range(4)] for cohort in watch.seen])
    close(4 * steps, (4 * steps).round())
    close(steps.sum(dim=1), [1] * 6)
    assert steps[:, 0].max() >= 0.5


def test_sampling_by_similarity_is_unbiased_while_the_updates_keep_changing():
    directions = 100 * torch.randn(151, 4, 3, generator=torch.Generator().manual_seed(0))

    def play(round, client):
        return {"delta": torch.cat([torch.eye(4)[client], directions[round, client]])}

    result = scripted(
        play, [60, 20, 15, 5], [0.0] * 7, 150, sampler=ClusteredBySimilarity(), clients_per_round=2
    )
    close(result.model.w[:4] / 150, [0.6, 0.2, 0.15, 0.05], tolerance=0.06)


@pytest.mark.parametrize("distance", ["angle", "l2", "l1"])
def test_once_all_are_known_a_round_has_one_client_of_each_kind(distance):
    deltas = torch.eye(3).repeat(3, 1) + 0.01 * torch.arange(9)[:, None]
    watch = Watch()
    sending(
        deltas, rounds=30, sampler=ClusteredBySimilarity(distance), clients_per_round=3, callbacks=[watch]
    )
    assert {client for updates in watch.updates[:20] for client in updates} == set(range(9))
    assert all(sorted(client % 3 for client in updates) == [0, 1, 2] for updates in watch.updates[20:])


@pytest.mark.parametrize("linkage_input", ["distances", "rows"])
def test_the_draws_follow_the_latest_finite_updates(linkage_input):
    sizes, latest, watch = [9, 2, 30, 5, 7, 4, 6], torch.zeros(7, 3, dtype=torch.float64), Watch()
    deltas = torch.randn(26, 7, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    deltas[::4, ::2], deltas[::5, 2] = math.nan, 0
    result = scripted(
        lambda round, client: {"delta": deltas[round, client]},
        sizes,
        [0.0] * 3,
        rounds=25,
        sampler=ClusteredBySimilarity(linkage_input=linkage_input),
        clients_per_round=3,
        callbacks=[Tolerate(), watch],
    )
    for logged, updates in zip(result.metrics["sampling/weight_variance"][1:], watch.updates, strict=True):
        matrix = clustered_by_similarity(sizes, 3, latest, linkage_input=linkage_input)
        assert logged == pytest.approx(float((matrix * (1 - matrix)).sum()) / 9)
        for client, update in updates.items():
            latest[client] = update.delta


def test_only_the_rows_of_the_last_cohort_are_computed_again(monkeypatch):
    real, computed = dissimilarity.distances_between, []

    def counting(rows, others, distance):
        computed.append(len(rows))
        return real(rows, others, distance)

    monkeypatch.setattr(dissimilarity, "distances_between", counting)
    sending(torch.eye(12), rounds=8, sampler=ClusteredBySimilarity(), clients_per_round=2)
    assert max(computed) == 2
    assert len(computed) <= 2 * 7  # against the known clients and against zero, from round 2


def test_updates_that_are_all_zero_leave_the_draws_by_size():
    results = [
        sending(torch.zeros(5, 2), [9, 2, 4, 7, 3], rounds=4, sampler=kind(), clients_per_round=2)
        for kind in (ClusteredBySize, ClusteredBySimilarity)
    ]
    assert last(results[0], "sampling/clients") == last(results[1], "sampling/clients")


@pytest.mark.parametrize("kind", [ClusteredBySize, ClusteredBySimilarity])
def test_draws_that_can_never_satisfy_a_robust_rule_are_refused(kind):
    with pytest.raises(SetupError, match=r"needs 7 distinct clients.*at most 3"):
        sending(torch.eye(8), [50, *[2] * 7], sampler=kind(), aggregator=Bulyan(f=1))


def test_similarity_needs_a_global_model_and_a_known_distance():
    with pytest.raises(SetupError, match="Local has none"):
        sending(torch.eye(2), sampler=ClusteredBySimilarity(), aggregator=Local())
    with pytest.raises(SetupError, match="Did you mean angle"):
        ClusteredBySimilarity("angel")


def test_unbiased_is_true_or_false():
    with pytest.raises(SetupError, match="true or false"):
        Uniform(unbiased="false")


def test_more_clients_than_their_distances_fit_are_refused_at_start_up():
    with pytest.raises(SetupError, match=r"up to 12,000 clients.*clustered_size"):
        draw(ClusteredBySimilarity(), [2] * 12_001, 10, rounds=0)


def test_condensed_distances_are_those_of_the_square_matrix():
    square, pairs = np.zeros((7, 7)), condensed.zeros(7)
    for client in (3, 0, 6):
        row = np.random.default_rng(client).random(7) * (np.arange(7) != client)
        for matrix in (square, pairs):
            condensed.put_row(matrix, client, row)
    assert np.array_equal(squareform(pairs), square)
    some = [0, 2, 3, 6]
    assert np.array_equal(squareform(condensed.among(pairs, some)), square[np.ix_(some, some)])
    assert condensed.among(pairs, list(range(7))) is pairs
