import math
import sys
from dataclasses import replace
from itertools import islice

import pytest
import torch

from flight import Callback, ClientRule, SetupError, aggregators, build, faults, samplers
from flight.aggregators import FedAvg, FedAvgM
from flight.compression import Quantize, TopK
from flight.conditions import Conditions
from flight.core.store import OWN
from flight.evaluation import EarlyStopping
from flight.functional import clip_update, dp_epsilon, dp_noise_multiplier
from flight.privacy import ClientDP
from flight.rules import BYOLUpdate, Ditto, FedBN, FedEMA, FedPer, FedRep, FineTune, Moon
from flight.samplers import Poisson
from tests.scripted import Watch, close, last, scripted, sending, vector
from tests.tiny import (
    CrashAt,
    CrashError,
    Net,
    assert_same,
    encoder_model,
    federation,
    images,
    points,
    rows_of,
    stored,
    summary_of,
)


def private(*callbacks, dp=None, **options):
    options = {"sampler": Poisson(), "clients_per_round": 2, **options}
    return federation(callbacks=[dp or ClientDP(noise_multiplier=1.0), *callbacks], **options)


def clipping(deltas, *callbacks, noise=0.0, **options):
    """All clients send their row, and it is clipped to 1."""
    callbacks = [ClientDP(noise_multiplier=noise), *callbacks]
    return sending(deltas, sampler=Poisson(), callbacks=callbacks, **options)


def hooked(**hooks):
    return type("Mine", (Callback,), hooks)()


@pytest.mark.parametrize(
    ("delta", "clipped"),
    [([3, 4], [1.2, 1.6]), ([0.3, 0.4], [0.3, 0.4]), ([0, 0], [0, 0]), ([3e200, -4e200], [1.2, -1.6])],
)
def test_clipping(delta, clipped):
    close(clip_update(vector(delta), 2), clipped)


def test_clipping_is_exact_for_long_and_for_huge_vectors_of_32_bits():
    for delta in (torch.full((3_000_000,), 0.1), torch.full((9,), 3e38)):
        assert clip_update(delta, 1.0).double().norm() == pytest.approx(1, abs=1e-6)


def test_epsilon_rises_with_rounds_and_rate_and_falls_with_noise():
    usual = dp_epsilon(2.0, 0.1, 10, 1e-5)
    assert 0 == dp_epsilon(2.0, 0.1, 0, 1e-5) < dp_epsilon(3.0, 0.1, 10, 1e-5) < usual
    assert usual < min(dp_epsilon(2.0, 0.1, 11, 1e-5), dp_epsilon(2.0, 0.2, 10, 1e-5))
    assert dp_epsilon(0.0, 0.1, 10, 1e-5) == math.inf


def test_the_sum_ignores_sizes_and_is_divided_by_the_expected_cohort():
    result = clipping([[3.0, 4.0]] * 6, sizes=[2, 3, 4, 5, 6, 7], clients_per_round=2, rounds=8)
    drawn = result.metrics["sampling/distinct"][1:]
    assert drawn.nunique() > 2
    close(result.model.w, vector([0.6, 0.8]) * drawn.sum() / 2)
    assert "privacy/epsilon" not in result.metrics


@pytest.mark.parametrize(
    "others",
    [
        list,
        lambda: [TopK(0.5)],
        lambda: [Quantize(1)],
        lambda: [faults.SignFlip([0], scale=1e6)],
        lambda: [hooked(transform_updates=lambda _, all, r: (replace(u, delta=u.delta * 99) for u in all))],
        lambda: [hooked(on_update=lambda _, update, round: update.delta.mul_(99))],
    ],
)
def test_removing_a_client_moves_the_sum_by_at_most_the_norm(others):
    deltas = (5 * torch.randn(3, 6, generator=torch.Generator().manual_seed(0))).tolist()
    absent = hooked(on_round_start=lambda _, round: round.excuse(0), keeps_privacy=True)
    whole, part = (
        clipping(deltas, *others(), *more, noise=1.0, sizes=[9, 2, 3]).model.w for more in ([], [absent])
    )
    assert (3 * (whole - part)).norm().item() == pytest.approx(1)


@pytest.mark.parametrize("non_finite", ["auto", "stop"])
def test_an_update_that_is_not_finite_counts_as_zero(non_finite):
    result = clipping([[math.nan, 0.0], [0.0, 2.0], [0.5, 0.0]], non_finite=non_finite)
    close(result.model.w, [0.5 / 3, 1 / 3])
    assert (last(result, "updates/rejected"), last(result, "privacy/clipped")) == (1, 0.5)
    with pytest.warns(UserWarning, match="Every update of round 1"):
        clipping([[math.inf]], noise=1.0)


def test_momentum_holds_the_noise_and_goes_on_in_empty_rounds():
    def steps(aggregator):
        clipping(
            [[1.0, 2.0]], Conditions(dropout=1), watch := Watch(), noise=1.0, rounds=2, aggregator=aggregator
        )
        return watch.weights[0].flat, watch.weights[1].flat - watch.weights[0].flat

    (first, second), (_, with_momentum) = steps(FedAvg()), steps(FedAvgM(momentum=0.5))
    assert first.all()
    close(with_momentum, second + 0.5 * first)


def test_another_transform_of_the_mean_gets_it_with_the_noise():
    double = hooked(transform_mean=lambda _, delta, round: 2 * delta, keeps_privacy=True)
    options = {"sampler": Poisson(), "callbacks": [double, ClientDP(noise_multiplier=1.0)]}
    close(sending([[5.0]], **options).model.w, 2 * clipping([[5.0]], noise=1.0).model.w)


def test_a_budget_is_spent_in_the_first_rounds_asked_for_and_no_further(tmp_path):
    def fit(name, rounds, *callbacks):
        local = {"schedule_rounds": 50}
        return private(*callbacks, dp=ClientDP(epsilon=9), output=tmp_path / name, local=local).fit(rounds)

    fit("straight", 4)
    with pytest.raises(CrashError):
        fit(
            "stopped",
            4,
            hooked(on_round_start=lambda _, round: round.number == 2 and CrashAt(2).on_update(0, round)),
        )
    assert last(fit("stopped", 3), "privacy/epsilon") < 8.5
    assert 8.97 < last(result := fit("stopped", 4), "privacy/epsilon") <= 9
    assert last(result, "privacy/noise_multiplier") == dp_noise_multiplier(9, 2 / 3, 4, 1e-5)
    with pytest.raises(SetupError, match="cannot go on to rounds=5"):
        fit("stopped", 5)
    assert_same(stored(tmp_path / "stopped"), stored(tmp_path / "straight"))
    assert summary_of(tmp_path / "stopped")["status"] == "finished"


def test_each_new_run_of_one_federation_is_calibrated_for_its_own_rounds():
    same = private(dp=ClientDP(epsilon=9))
    same.check(1)
    assert [last(same.fit(rounds), "privacy/epsilon") for rounds in (2, 4)] == pytest.approx(
        [9, 9], rel=0.003
    )


def test_the_summary_never_has_an_epsilon_that_is_too_low(tmp_path):
    seen = []
    reader = hooked(on_row=lambda _, row, run: seen.append(summary_of(tmp_path)["privacy"]["epsilon"]))
    crash = hooked(on_round_start=lambda _, round: CrashAt(4).on_update(None, round))
    with pytest.raises(CrashError):
        private(reader, crash, Conditions(0.5), output=tmp_path, evaluate_every=2).fit(9)
    spent = [dp_epsilon(1.0, 2 / 3, rounds, 1e-5) for rounds in range(6)]
    assert seen == [row.get("privacy/epsilon") for row in rows_of(tmp_path)] == [0, None, spent[2], None]
    assert summary_of(tmp_path)["privacy"] == {
        "epsilon": spent[3],
        "delta": 1e-5,
        "accountant": "rdp",
        "noise_multiplier": 1.0,
    }
    assert last(private(Conditions(0.5), output=tmp_path).fit(5), "privacy/epsilon") == spent[5]


@pytest.mark.parametrize(
    "options",
    [
        *(
            {"aggregator": getattr(aggregators, name)()}
            for name in "FedProx FedAvgM FedAdam FedYogi FedAdagrad".split()
        ),
        *({"rules": [rule]} for rule in (Moon(), FedPer(), FedRep(head_epochs=1), Ditto(), FineTune())),
        {"model": Net(norm=True), "rules": [FedBN()]},
        {"model": Net(norm=True), "local": {"keep_statistics": True, "stack": 2}},
        {"model": encoder_model(), "make": images, "rules": [FedEMA()], "local": {"keep_statistics": True}},
    ],
)
def test_what_keeps_the_guarantee_is_allowed(options):
    others = (TopK(0.5), Conditions(0.1, deadline=99), faults.SignFlip(), Watch())
    assert last(private(*others, **options).fit(2), "privacy/epsilon") == dp_epsilon(1.0, 2 / 3, 2, 1e-5)


def test_a_frozen_batchnorm_is_allowed():
    model = Net(norm=True)
    model.body[1].eval()
    assert private(model=model).fit(2).model.body[1].running_var.tolist() == [1] * 6


@pytest.mark.parametrize(
    "name", "Scaffold FedNova FedDyn FedBuff Local Median TrimmedMean Krum MultiKrum Bulyan".split()
)
def test_other_aggregators_are_refused(name):
    options = {"aggregator": getattr(aggregators, name)(), "sizes": [4] * 12, "clients_per_round": 11}
    with pytest.raises(SetupError, match=f"noisy mean, which {name}"):
        private(**options).check(1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (ClientDP, "exactly one"),
        (lambda: ClientDP(noise_multiplier=1.0, epsilon=1.0), "exactly one"),
        (lambda: ClientDP(epsilon=1.0, delta=1.0), "privacy.delta"),
        (lambda: ClientDP(0, epsilon=1.0), "privacy.clip_norm"),
        (lambda: dp_noise_multiplier(1e30, 1.0, 1, 1e-5), "less extreme"),
        (lambda: private(sampler=samplers.Uniform()), "sampler=poisson"),
        (lambda: private(sampler=type("Mine", (Poisson,), {})()), "sampler=poisson"),
        (lambda: private(aggregator=type("Mine", (FedAvg,), {})()), "keeps_privacy"),
        (lambda: private(ClientDP(epsilon=1.0)), "cannot be combined"),
        (lambda: private(faults.ALIE()), "ALIE"),
        (lambda: private(type("Mine", (faults.IPM,), {})()), "Mine lets one client"),
        (lambda: private(EarlyStopping(), validation_data=[points(4)] * 3), "Early stopping on val/top1"),
        (lambda: private(EarlyStopping("train/loss")), "Early stopping on train/loss"),
        (lambda: private(EarlyStopping("site/a/val/top1")), "Early stopping on site/a/val/top1"),
        (lambda: private(model=Net(norm=True)), "GroupNorm.*keep_statistics.*fedbn"),
        (
            lambda: private(
                model=encoder_model(),
                make=images,
                rules=[BYOLUpdate(aggregate_encoder="target")],
                local={"keep_statistics": True},
            ),
            "aggregate_encoder=online",
        ),
    ],
)
def test_refusals(make, message):
    with pytest.raises(SetupError, match=message):
        make().check(1)


def test_only_noise_needs_the_accountant(monkeypatch):
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    close(clipping([[2.0]]).model.w, [1.0])
    with pytest.raises(SetupError, match=r"\[privacy\]"):
        private().check(1)


@pytest.mark.parametrize("name", ["variance", "counter", "frozen"])
def test_a_change_in_a_shared_buffer_is_an_error(name):
    with pytest.raises(SetupError, match=f"changed the shared buffer {name}"):
        scripted(
            lambda *_: {name: 7}, 2, [0.0], sampler=Poisson(), callbacks=[ClientDP(noise_multiplier=1.0)]
        )


def test_nothing_reaches_the_buffers_after_that_check():
    smuggle = hooked(on_update=lambda _, update, round: update.buffers["variance"].add_(update.delta.sum()))
    assert clipping([[0.5]], smuggle).model.variance == 1


def test_a_client_cannot_be_counted_twice():
    twice = hooked(transform_updates=lambda _, updates, round: (u for u in updates for _ in range(2)))
    with pytest.raises(SetupError, match="a second one"):
        clipping([[1.0]], twice)


def test_an_own_aggregator_may_opt_in_but_not_skip_a_round():
    class Mine(FedAvg):
        keeps_privacy = True

    class Skipping(FedAvg):
        keeps_privacy = True

        def aggregate(self, updates, round):
            return super().aggregate(updates, round) if round.present else None

    close(clipping([[2.0]], aggregator=Mine()).model.w, [1.0])
    with pytest.raises(SetupError, match="in every round"):
        clipping([[2.0]], Conditions(dropout=1), aggregator=Skipping())


def _step(run):
    run.weights = run.weights.step(torch.ones_like(run.weights.flat))


STEERING = {
    "changed the updates": {"transform_updates": lambda _, all, r: (replace(u, delta=-u.delta) for u in all)},
    "changed the update": {"transform_updates": lambda _, all, r: (replace(u, state={"n": 1}) for u in all)},
    "changed the upd": {"transform_updates": lambda _, updates, round: islice(updates, 2)},
    "changed the mean delta": {"transform_mean": lambda _, delta, round: delta.neg_()},
    "changed the gl": {"transform_updates": lambda _, all, round: (_step(round.run) or u for u in all)},
    "supervise_transform sees": {"supervise_transform": lambda _, callback, call, round, given: call(given)},
    "sent a message": {"on_round_start": lambda _, round: round.send(0, "loss", 1.0)},
    "changed who trains": {"on_round_start": lambda _, round: round.excuse(max(round.cohort))},
    "changed who": {"on_round_start": lambda _, round: round.cohort.popitem()},
    "stopped the run": {"on_round_end": lambda _, round: round.stop("The loss is low.")},
    "changed the global weights": {"on_round_end": lambda _, round: _step(round.run)},
    "changed the global": {"on_update": lambda _, update, round: round.weights.flat.data.add_(update.delta)},
    "changed the": {"on_row": lambda _, row, run: row["round"] == 1 and _step(run)},
    "changed the g": {"on_row": lambda _, row, run: row["round"] == 2 and _step(run)},
    "changed a client's state": {
        "on_update": lambda _, u, round: round.run.store.put(0, OWN, {"x": u.delta})
    },
    "changed FedAvgM": {"on_evaluate": lambda _, round: setattr(round.run.plan.aggregator, "lr", 0.5)},
    "changed ClientDP": {"on_round_end": lambda _, r: setattr(r.run.plan.callbacks[-2], "clip_norm", 0.5)},
}


@pytest.mark.parametrize("deed", STEERING)
def test_a_callback_that_steers_the_run_gets_no_epsilon_unless_it_promises_to_keep_privacy(deed, tmp_path):
    def fit(name, **promise):
        callback = hooked(**STEERING[deed], **promise)
        options = {"aggregator": FedAvgM(), "clients_per_round": 3, "output": tmp_path / name}
        federation(callbacks=[ClientDP(noise_multiplier=1.0), callback], sampler=Poisson(), **options).fit(2)
        return summary_of(tmp_path / name)["privacy"]

    with pytest.warns(UserWarning, match=f"reports no epsilon.*Mine.{deed}"):
        found = fit("silent")
    assert found["epsilon"] is None
    assert deed in found["withheld"]
    if deed != "changed the g":  # whose row was written before it acted
        assert "privacy/epsilon" not in rows_of(tmp_path / "silent")[-1]
    assert fit("promising", keeps_privacy=True)["epsilon"] > 0


class Norms(Callback):
    """Looks at the updates before they are clipped, and at their noisy mean."""

    def transform_updates(self, updates, round):
        updates = list(updates)
        round.log("longest", max((update.delta.norm().item() for update in updates), default=0))
        return iter(updates)

    def transform_mean(self, delta, round):
        round.log("step", delta.norm())
        return delta.clone()


class Anchored(ClientRule):
    fastest_loop = "lean"

    def on_receive(self, model, visit):
        self.start = model.head.bias.clone()

    def adjust_gradients(self, model, visit):
        model.head.bias.grad.add_(model.head.bias - self.start)

    def on_send(self, model, visit):
        visit.state["visits"] = visit.state.get("visits", 0) + 1


@pytest.mark.filterwarnings("error:.*no epsilon")
def test_watching_in_any_hook_costs_neither_epsilon_nor_a_bit():
    def fit(*watchers):
        dp, options = ClientDP(0.01, 1.0), {"rules": [Anchored()], "aggregator": FedAvgM()}
        return private(TopK(0.5), *watchers, dp=dp, **options).fit(3)

    watched = fit(Norms(), Watch(), hooked(on_row=lambda *_: None, on_update=lambda *_: None))
    assert last(watched, "privacy/epsilon") == dp_epsilon(1.0, 2 / 3, 3, 1e-5)
    assert watched.metrics["longest"].max() > 0.01
    assert_same(watched.model.state_dict(), fit().model.state_dict())


def test_the_doubt_outlasts_the_callback(tmp_path):
    with pytest.warns(UserWarning, match="no epsilon"):
        private(hooked(**STEERING["sent a message"]), output=tmp_path).fit(1)
    with pytest.warns(UserWarning, match="no epsilon"):
        assert math.isnan(last(private(output=tmp_path).fit(2), "privacy/epsilon"))


class Passing(ClientRule):
    """Each client starts where the one before it ended."""

    bias = None

    def on_receive(self, model, visit):
        if self.bias is not None:
            model.head.bias.copy_(self.bias)

    def on_send(self, model, visit):
        self.bias = model.head.bias.clone()


class OnTheServer(ClientRule):
    def after_aggregate(self, state, client, round):
        state["others"] = len(round.accepted)


@pytest.mark.parametrize("rule", [Passing, OnTheServer])
def test_a_rule_that_links_clients_gets_no_epsilon(rule):
    with pytest.warns(UserWarning, match=f"no epsilon.*{rule.__name__}"):
        result = private(rules=[rule()], clients_per_round=3).fit(2)
    assert not any("privacy/epsilon" in row for row in result._run.rows[1:])


def test_the_setting_brings_its_sampler_and_drops_statistics_of_the_clients_images():
    words = ["privacy=gaussian", "model=supervised", "data.limit=50"]
    settings = build(words).settings
    assert (settings["sampler"]["name"], settings["privacy"]["epsilon"]) == ("poisson", 8)
    assert settings["backbone"]["standardize"] is False
    assert build([*words, "privacy.noise_multiplier=1"]).settings["privacy"]["epsilon"] is None
    with pytest.raises(SetupError, match=r"backbone\.standardize=false"):
        build([*words, "backbone.standardize=true"]).federation.check(1)
    with pytest.raises(SetupError, match="sampler=poisson"):
        build([*words, "sampler=uniform"]).federation.check(1)


def test_a_callback_that_sets_what_visits_read_gets_no_epsilon():
    class Plateau(Callback):
        factor = loss = 1.0

        def on_update(self, update, round):
            self.loss = update.metrics["train/loss"]

        def on_round_start(self, round):
            self.factor = self.loss

        def schedule(self, done):
            return self.factor

    plateau = Plateau()
    with pytest.warns(UserWarning, match=r"no epsilon.*Plateau\.factor"):
        result = private(plateau, local={"schedule": plateau.schedule}, clients_per_round=3).fit(3)
    assert result.metrics["privacy/epsilon"][2:].isna().all()
