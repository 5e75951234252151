import math
from collections import Counter

import pytest

from flight import SetupError
from flight.aggregators import FedBuff
from flight.compression import TopK
from flight.conditions import Conditions
from flight.samplers import Multinomial, Poisson, Uniform
from tests.scripted import Watch, close, scripted, sending
from tests.tiny import CrashAt, CrashError, Net, assert_same, federation, stored


def test_a_full_buffer_of_equal_clients_is_fedavg():
    buffered, plain = (
        federation(Net(norm=True), sizes=(8, 8, 8), **options).fit(3).model.state_dict()
        for options in ({"aggregator": FedBuff(buffer=3)}, {})
    )
    for name, value in plain.items():
        close(buffered[name], value, 1e-6)


def test_stale_updates_weigh_less_sizes_do_not_count_and_an_upload_counts_when_it_arrives():
    result = sending(
        [[1.0, 0.0], [0.0, 1.0]],
        sizes=[2, 9],
        rounds=3,
        aggregator=FedBuff(buffer=1, lr=0.5, exponent=2),
        callbacks=[Conditions(step_seconds=[1, 2]), TopK(0.5)],
    )
    # Both arrive at second 2, and the tie goes to client 0.
    close(result.model.w, [0.5 + 0.5, 0.5 / 3**2])
    rows = result.metrics[1:]
    assert rows["clock/total"].tolist() == [1, 2, 2]
    assert rows["fedbuff/staleness_max"].tolist() == [0, 0, 2]
    assert rows["sampling/clients"].tolist() == [[0, 1], [0], [0]]
    assert rows["bytes/up"].tolist() == [12 + 16] * 3  # one value with its index, and the buffers


def test_without_conditions_a_step_takes_a_second():
    assert federation(aggregator=FedBuff(2)).fit(2).metrics["clock/total"].tolist() == [0, 3, 5]


def test_idle_clients_are_drawn_evenly_until_all_places_are_taken():
    aggregator = FedBuff(buffer=2)
    watch = Watch(lambda round: set(aggregator.busy_clients()))
    slow = Conditions(step_seconds=[1, 1, 1e6, 1, 1, 1e6, 1, 1])
    result = sending(
        [[1.0]] * 8, rounds=150, clients_per_round=4, aggregator=aggregator, callbacks=[slow, watch]
    )
    cohorts = result.metrics["sampling/clients"][2:].tolist()
    assert all(
        len({*drawn, *busy}) == 4 == len(drawn) + len(busy)
        for drawn, busy in zip(cohorts, watch.seen, strict=False)
    )
    counts = Counter(client for drawn in cohorts[30:] for client in drawn)
    assert counts.keys() == {0, 1, 3, 4, 6, 7}
    assert list(counts.values()) == pytest.approx([40] * 6, abs=14)


def test_a_rejected_client_stays_idle_and_a_short_buffer_is_still_divided_by_its_length():
    def play(round, client):
        return {"delta": [math.nan if client else 1.0]}

    result = scripted(play, 2, [0.0], rounds=2, aggregator=FedBuff(2), non_finite="exclude")
    close(result.model.w, [1.0])
    assert result.metrics["sampling/clients"][2] == [0, 1]


@pytest.mark.parametrize("cache_mb", [0, 1])
def test_a_restart_keeps_the_updates_in_flight_and_the_disk_keeps_no_others(tmp_path, cache_mb):
    def fit(name, *callbacks):
        options = {"sizes": [4, 8, 12, 16] * 3, "clients_per_round": 4, "cache_mb": cache_mb}
        callbacks = [Conditions(spread=1), *callbacks]
        federation(aggregator=FedBuff(2), callbacks=callbacks, output=tmp_path / name, **options).fit(10)

    fit("straight")
    with pytest.raises(CrashError):
        fit("stopped", CrashAt(5))
    fit("stopped")
    assert_same(stored(tmp_path / "stopped"), straight := stored(tmp_path / "straight"))
    assert len(straight["clients"]) == 2
    for name in ("straight", "stopped"):
        assert len(list((tmp_path / name / "checkpoints" / "clients").iterdir())) <= 4


@pytest.mark.parametrize("sampler", [Poisson(), Multinomial(), Uniform(unbiased=True)])
def test_other_samplers_are_refused(sampler):
    with pytest.raises(SetupError, match="sampler=uniform"):
        federation(aggregator=FedBuff(2), sampler=sampler).check(1)


def test_a_buffer_that_could_never_fill_is_refused():
    with pytest.raises(SetupError, match="only 3 clients are at work"):
        federation(aggregator=FedBuff(4)).check(1)
