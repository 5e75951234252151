from types import SimpleNamespace

import numpy as np
import pytest

from flight import Round
from flight.aggregators import FedAvg
from flight.samplers import ClusteredBySize, Multinomial, Poisson, Uniform
from tests.scripted import close, sending


class Sizes(list):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return super().__iter__()


def cohorts(sampler, sizes, per_round, rounds):
    plan = SimpleNamespace(
        seed=0, sizes=sizes, clients=len(sizes), clients_per_round=per_round, aggregator=FedAvg()
    )
    sampler.setup(run := SimpleNamespace(plan=plan))
    return [sampler.sample(Round(run, number)) for number in range(1, rounds + 1)]


def test_each_client_is_drawn_independently():
    drawn = np.array(
        [[client in cohort for client in range(8)] for cohort in cohorts(Poisson(), [5] * 8, 2, 4000)]
    )
    assert np.cov(drawn.T) == pytest.approx(np.eye(8) * 0.25 * 0.75, abs=0.015)
    assert drawn.mean(axis=0) == pytest.approx(0.25, abs=0.025)
    assert (~drawn.any(axis=1)).mean() == pytest.approx(0.75**8, abs=0.02)


def test_weights_are_shares_of_the_cohort_or_unbiased():
    sizes = [1, 2, 3, 10]
    for usual, unbiased in zip(
        *(cohorts(Poisson(flag), sizes, 2, 20) for flag in (False, True)), strict=True
    ):
        assert usual == pytest.approx(
            {client: sizes[client] / sum(sizes[c] for c in usual) for client in usual}
        )
        assert unbiased == pytest.approx({client: sizes[client] / 8 for client in usual})


def test_an_empty_round_is_logged_and_keeps_the_weights():
    result = sending([[1.0]] * 4, rounds=12, sampler=Poisson(), clients_per_round=1)
    counts = result.metrics["sampling/distinct"][1:]
    assert 0 < (counts == 0).sum() < 12
    close(result.model.w, [(counts > 0).sum()])


@pytest.mark.parametrize("kind", [Poisson, lambda: Poisson(True), Uniform, Multinomial, ClusteredBySize])
def test_only_the_first_round_goes_over_all_clients(kind):
    once, often = Sizes(range(1, 50)), Sizes(range(1, 50))
    cohorts(kind(), once, 5, 1)
    cohorts(kind(), often, 5, 9)
    assert often.passes == once.passes


def test_draws_by_size_are_numpys():
    sizes = [3, 9, 1, 20, 7]
    for number, cohort in enumerate(cohorts(Multinomial(), sizes, 4, 30), 1):
        round = Round(SimpleNamespace(plan=SimpleNamespace(seed=0)), number)
        drawn = round.rng("sample").choice(5, 4, p=np.array(sizes) / 40).tolist()
        assert cohort == {client: drawn.count(client) / 4 for client in drawn}
