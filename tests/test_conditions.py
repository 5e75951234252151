import itertools
import math

import numpy as np
import pytest

from flight import Callback, SetupError
from flight.aggregators import ATC, FedAdam, FedAvg, FedBuff, FedDyn, Median
from flight.compression import TopK
from flight.conditions import Conditions
from flight.faults import SignFlip
from flight.models import MultiTask
from flight.rules import Ditto, FedRep
from tests.scripted import Cohorts, Watch, close, sending
from tests.tiny import Net, Spy, assert_same, copied, encoder_model, federation, images


def run(*callbacks, rounds=3, **options):
    """Three clients whose visits have 3, 5 and 2 steps."""
    return federation(callbacks=list(callbacks), **options).fit(rounds)


def column(result, key):
    return result.metrics[key][1:].tolist()


def test_default_conditions_change_no_weight_and_wait_for_the_slowest():
    result = run(Conditions())
    assert_same(copied(result.model), copied(run().model))
    assert result.metrics["clock/total"].tolist() == [0, 5, 10, 15]
    assert column(result, "clock/round") == [5] * 3


def test_losing_a_client_equals_not_drawing_it():
    watch = Watch()
    lossy = run(Conditions(dropout=0.3), watch, rounds=6, seed=1)
    arrived = [list(updates) for updates in watch.updates]
    assert {len(clients) for clients in arrived} > {3}
    sampler = Cohorts(arrived)
    sampler.may_be_empty = True
    close(run(sampler=sampler, rounds=6, seed=1).model.head.weight, lossy.model.head.weight, 1e-6)
    assert column(lossy, "conditions/dropped") == [3 - len(clients) for clients in arrived]


def test_who_drops_out_depends_on_the_seed_the_round_and_the_client_alone():
    def arrived(**options):
        watch = Watch()
        sending([[1.0]] * 40, rounds=10, callbacks=[Conditions(dropout=0.25), watch], **options)
        return [set(updates) for updates in watch.updates]

    usual = arrived()
    assert usual == arrived(aggregator=Median()) == arrived(aggregator=FedDyn()) != arrived(seed=1)
    assert arrived(sampler=Cohorts([range(20, 40)] * 10)) == [clients - {*range(20)} for clients in usual]
    assert len(set(map(frozenset, usual))) == 10
    assert sum(map(len, usual)) / 400 == pytest.approx(0.75, abs=0.07)


def test_a_lost_client_downloads_but_neither_trains_nor_uploads_nor_changes_its_state():
    spy, watch = Spy(), Watch(lambda round: round.run.store.get(1))
    result = run(Conditions(deadline=4), watch, rules=[spy], aggregator=FedDyn())
    size = sum(parameter.nbytes for parameter in Net().parameters())
    assert {client for _, client in spy.before} == {0, 2}
    assert watch.seen == [None] * 3
    assert (column(result, "bytes/down"), column(result, "bytes/up")) == ([3 * size] * 3, [2 * size] * 3)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("aggregator", [FedAvg, FedAdam, FedDyn, Median])
@pytest.mark.parametrize(("deadline", "seconds"), [(None, 0), (9, 9)])
def test_a_round_that_loses_everybody_changes_nothing(aggregator, deadline, seconds):
    result = run(Conditions(dropout=1, deadline=deadline), aggregator=aggregator())
    assert_same(copied(result.model), copied(Net()))
    assert column(result, "clock/round") == [seconds] * 3
    assert column(result, "conditions/late") == column(result, "updates/accepted") == [0] * 3


def test_speeds_are_log_normal_and_stay_with_their_clients():
    watch = Watch(lambda round: dict(round.seconds))
    sending([[1.0]] * 300, rounds=2, callbacks=[Conditions(step_seconds=2, spread=0.5), watch])
    assert watch.seen[0] == watch.seen[1]
    logs = np.log(list(watch.seen[0].values()))
    assert (logs.mean(), logs.std()) == pytest.approx((math.log(2), 0.5), abs=0.08)


@pytest.mark.parametrize("local", [{"loop": "lightning"}, {}, {"loop": "graph"}, {"stack": 3}], ids=str)
def test_a_late_client_takes_the_steps_that_fit_and_keeps_its_weight(local):
    model, watch = type("Plain", (Net,), {"fastest_loop": "graph"})(), Watch()
    result = run(Conditions(step_seconds=0.1, deadline=0.3, late="partial"), watch, model=model, local=local)
    assert [(u.steps, u.weight) for u in watch.updates[-1].values()] == [(3, 0.3), (3, 0.5), (2, 0.2)]
    assert (column(result, "conditions/late"), column(result, "clock/round")) == ([1] * 3, [0.3] * 3)


@pytest.mark.parametrize(
    ("rule", "steps"), [(Ditto(), 10), (Ditto(epochs=2), 15), (FedRep(head_epochs=3), 20)]
)
def test_further_phases_take_time_and_cannot_be_cut_short(rule, steps):
    assert column(run(Conditions(), rules=[rule], rounds=1), "clock/round") == [steps]
    with pytest.raises(SetupError, match=type(rule).__name__):
        run(Conditions(deadline=9, late="partial"), rules=[rule])


def test_callbacks_act_in_a_fixed_order_however_they_are_listed():
    def ended(order):
        parts = [Conditions(deadline=4), SignFlip([0, 1], scale=3), TopK(0.2)]
        result = run(*(parts[index] for index in order))
        assert column(result, "byzantine/clients") == [[0]] * 3
        return copied(result.model)

    for order in itertools.permutations(range(3)):
        assert_same(ended(order), ended(range(3)))


def test_a_client_that_another_callback_excuses_is_lost_too():
    class Excuse(Callback):
        def on_round_start(self, round):
            round.excuse(1)

    assert column(run(Excuse(), Conditions()), "clock/round") == [3] * 3
    assert column(run(Excuse(), Conditions(deadline=7)), "clock/round") == [7] * 3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Conditions(late="partial"), "Set conditions.deadline"),
        (lambda: Conditions(dropout=1.5), "conditions.dropout"),
        (lambda: Conditions(step_seconds=[1, 0]), "conditions.step_seconds"),
        (lambda: run(Conditions(step_seconds=[1, 1])), "2 values for 3 clients"),
        (lambda: run(Conditions(deadline=1.9)), "loses every client: the fastest needs 2 seconds"),
        (lambda: run(Conditions(deadline=0.9, late="partial")), "the fastest needs 1 seconds"),
        (lambda: run(Conditions(deadline=9), aggregator=FedBuff(2)), "FedBuff waits for no deadline"),
        (lambda: run(Conditions(), Conditions(0.1)), "cannot be combined"),
    ],
)
def test_refusals(make, message):
    with pytest.raises(SetupError, match=message):
        make()


@pytest.mark.filterwarnings("ignore:Collapse")
def test_atc_asks_nothing_of_a_lost_client_and_its_first_stage_has_its_own_length():
    def fit(**options):
        model = encoder_model(lambda backbone, **heads: MultiTask(backbone, 3, **heads))
        aggregator = ATC(assign_rounds=1, assign_steps=7, top_k=2, probe_size=4)
        return federation(model, (8, 8, 8, 8), images, aggregator=aggregator, **options).fit(3)

    assert column(fit(callbacks=[Conditions()]), "clock/round") == [7, 2, 2]
    lossy = fit(callbacks=[Conditions(step_seconds=[1, 1, 1, 9], deadline=7)])
    assert column(lossy, "bytes/up") == column(fit(sampler=Cohorts([[0, 1, 2]] * 3)), "bytes/up")
    sampler = Cohorts([[], [0, 1], []])
    sampler.may_be_empty = True
    assert column(fit(sampler=sampler), "updates/accepted") == [0, 2, 0]
