"""What a user's own callback, sampler or aggregator can do with a round."""

from dataclasses import replace

import pytest

from flight import Aggregator, Callback, SetupError
from flight.aggregators import FedAvg, FedAvgM, FedDyn, Median, RunningMean
from tests.scripted import Cohorts, Lose, close, last, sending
from tests.tiny import federation


class Double(Callback):
    def transform_mean(self, delta, round):
        return 2 * delta + 1


class Excuse(Callback):
    def __init__(self, client):
        self.client = client

    def on_round_start(self, round):
        round.excuse(self.client)


def test_an_excused_clients_weight_is_spread_over_the_others():
    close(sending([[1.0], [10.0], [4.0]], sizes=[2, 5, 4], callbacks=[Excuse(1)]).model.w, [3.0])


def test_only_a_drawn_client_that_has_not_begun_can_be_excused():
    class Late(Callback):
        def on_update(self, update, round):
            round.excuse(1)

    for callback in (Excuse(2), Late()):
        with pytest.raises(SetupError, match="on_round_start"):
            sending([[1.0]] * 2, callbacks=[callback])


def test_a_round_is_empty_only_if_its_sampler_allows_that():
    sampler = Cohorts([[0], [], [0]])
    with pytest.raises(SetupError, match="may_be_empty"):
        sending([[1.0]], rounds=3, sampler=sampler)
    sampler.may_be_empty = True
    result = sending(
        [[1.0]], rounds=3, sampler=sampler, aggregator=FedAvgM(momentum=0.5), callbacks=[Double()]
    )
    close(result.model.w, [3 + (1.5 + 3)])  # the momentum holds the transformed mean, and sat out round 2


def test_a_transformed_mean_is_part_of_a_runs_identity():
    assert Double().affects_results


@pytest.mark.parametrize("aggregator", [Median(), FedDyn()])
def test_an_aggregator_without_a_mean_is_refused(aggregator):
    with pytest.raises(SetupError, match=f"{type(aggregator).__name__} forms none"):
        federation(aggregator=aggregator, callbacks=[Double()]).check(1)


def test_an_own_aggregator_passes_its_mean_on_or_is_found_out():
    class Half(Aggregator):
        forms_mean = True

        def aggregate(self, updates, round):
            return round.weights.step(round.transform_mean(RunningMean.of(updates).delta()) / 2)

    class Forgetful(FedAvg):
        def aggregate(self, updates, round):
            return round.weights.step(RunningMean.of(updates).delta())

    close(sending([[1.0]], aggregator=Half(), callbacks=[Double()]).model.w, [1.5])
    with pytest.raises(SetupError, match=r"must call `round\.transform_mean`"):
        sending([[1.0]], aggregator=Forgetful(), callbacks=[Double()])


def test_an_updates_own_byte_count_replaces_that_of_its_delta_even_if_it_is_lost_later():
    class Cheap(Callback):
        def transform_updates(self, updates, round):
            return (replace(update, nbytes=3) for update in updates)

    assert last(sending([[1.0] * 9] * 2, callbacks=[Cheap(), Lose([0])]), "bytes/up") == 2 * (3 + 16)


def test_an_unknown_stage_is_refused():
    callback = Callback()
    callback.round_stage = "compresion"
    with pytest.raises(SetupError, match="Did you mean compression"):
        federation(callbacks=[callback]).check(1)
