import math
from argparse import Namespace

import pytest
import torch
from torch import nn

from flight import ClientRule, LocalTraining, SetupError
from flight.aggregators import FedDyn, FedNova, FedProx, Local, Median, Scaffold
from flight.faults import LabelFlip, SignFlip
from flight.models import Backbone, Supervised
from flight.rules import Ditto, FedBN, FedPer, FedRep, FineTune, Moon
from tests.methods import Counting
from tests.scripted import Cohorts, Watch, close
from tests.tiny import (
    Net,
    Spy,
    assert_same,
    copied,
    encoder_model,
    federation,
    images,
    points,
    under,
    untimed,
)

RULES = [FedBN(), FedPer(), FedRep(head_epochs=2), Ditto(), FineTune()]
EACH = pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
TESTS = [points(6, seed) for seed in (7, 8, 9)]
UNSEEN = [(points(8, 10), points(6, 11))]


class Graphed(Net):
    fastest_loop = "graph"


class Shared(Counting):
    """Its extra state changes its loss."""

    private_modules = ()


class Decaying(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)


def client_models(result):
    return [copied(result.client_model(client)) for client in range(3)]


def global_weights(model, rounds=3, callbacks=(), **options):
    watch = Watch()
    federation(model, callbacks=[*callbacks, watch], client_test_data=TESTS, **options).fit(rounds)
    return watch.weights


@pytest.mark.parametrize("rule", [Ditto(), FineTune(), FineTune(2, "head")])
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Net(norm=True, dropout=0.3, momentum=0.9), {"aggregator": Scaffold(), "clients_per_round": 2}),
        (Net(norm=True), {"aggregator": FedNova(), "local": {"keep_statistics": True}}),
        (Net(dropout=0.3), {"aggregator": FedDyn(), "local": {"loop": "lightning", "schedule": "linear"}}),
        (Shared(Namespace(lr=0.05)), {"aggregator": FedProx(), "local": {"keep_optimizer": True}}),
    ],
    ids=["scaffold", "fednova", "feddyn", "extra state"],
)
def test_ditto_and_fine_tuning_never_change_the_global_weights(rule, model, options):
    assert_same(global_weights(model, rules=[rule], **options), global_weights(model, **options))


@EACH
def test_neither_do_unseen_clients_and_evaluations(rule):
    def run(**options):
        parts = {"rules": [rule], "client_test_data": TESTS, "callbacks": [watch := Watch()], **options}
        return client_models(federation(Net(norm=True, dropout=0.3), **parts).fit(3)), watch.weights

    assert_same(run(unseen_data=UNSEEN), run(evaluate_every=3))


@EACH
def test_the_scores_are_those_of_the_clients_models(rule):
    result = federation(Net(norm=True, dropout=0.3), rules=[rule], client_test_data=TESTS).fit(2)
    for client, (x, y) in enumerate(data.tensors for data in TESTS):
        loss = nn.functional.cross_entropy(result.client_model(client)(x), y)
        close(result.metrics[f"client/{client}/test/loss"].iloc[-1], loss.item(), 1e-6)
    assert (result.model is not None) == isinstance(rule, Ditto | FineTune)


@EACH
def test_each_loop_and_engine_agrees_or_refuses_by_name(rule):
    def run(**local):
        parts = {"rules": [rule], "client_test_data": TESTS, "unseen_data": UNSEEN, "local": local}
        result = federation(Graphed(norm=True, momentum=0.9), **parts).fit(2)
        return client_models(result), untimed(result._run.rows)

    lean = run()
    assert_same(run(loop="lightning"), lean)
    if isinstance(rule, FedRep | Ditto):
        for local in ({"loop": "graph"}, {"stack": 2}):
            with pytest.raises(SetupError, match=type(rule).__name__):
                run(**local)
    else:
        assert_same(run(loop="graph"), lean)
        torch.testing.assert_close(run(stack=2)[0], lean[0], atol=1e-4, rtol=0)


@EACH
def test_faults_a_robust_rule_and_moon_combine_with_it(rule):
    def run(*callbacks):
        options = {"rules": [rule, Moon()], "aggregator": Median(), "callbacks": callbacks}
        return federation(Net(norm=True), **options).fit(2)

    for fault in (SignFlip([0], scale=100.0), LabelFlip([0], classes=3)):
        own = run(fault).client_model(1).state_dict()
        assert all(value.abs().max() < 5 for value in own.values() if value.is_floating_point())


def test_fedper_is_the_private_head():
    def run(private_head, *rules):
        torch.manual_seed(0)
        model = Supervised(Backbone("cnn", channels=1, size=8, widths=[3, 4]), 3, private_head=private_head)
        result = federation(model, make=images, rules=rules, test_data=images(6), clients_per_round=2).fit(3)
        return client_models(result), untimed(result._run.rows)

    assert_same(run(False, FedPer()), run(True))


@pytest.mark.parametrize(("rule", "kept"), [(FedBN(), "body.1"), (FedPer(), "head"), (FedRep(), "head")])
def test_private_tensors_start_fresh_stay_with_the_client_and_cost_nothing(rule, kept):
    spy, model = Spy(), Net(norm=True)
    result = federation(model, rules=[rule, spy], sampler=Cohorts([[0], [1], [0]])).fit(3)
    assert_same(under(kept, spy.before[2, 1]), under(kept, copied(model)))
    assert_same(under(kept, spy.before[3, 0]), under(kept, spy.after[1, 0]))
    shared = sum(value.nbytes for name, value in copied(model).items() if not name.startswith(kept))
    assert result.metrics["bytes/up"][1] == result.metrics["bytes/down"][1] == shared
    assert not hasattr(model, "private_modules")


@pytest.mark.filterwarnings("error:.*initial values")
@pytest.mark.parametrize(("rule", "kept"), [(FedBN(), False), (FedPer(), True)])
def test_an_unseen_client_that_is_scored_on_initial_statistics_is_pointed_out(rule, kept):
    def score(steps):
        options = {"rules": [rule], "unseen_data": [(points(8, 7), points(9, 8))]}
        federation(Net(norm=True), local={"steps": steps, "keep_statistics": kept}, **options).fit(0)

    with pytest.warns(
        UserWarning, match=r"unseen/top1 of client 0: .* 2 batches, .* body\.1 still hold 81\.0%"
    ):
        score(2)
    score(66)


def test_a_rule_adds_to_the_modules_own_private_modules():
    (weights,) = global_weights(Counting(Namespace(lr=0.05)), 1, rules=[FedBN()])
    assert set(weights) == {"body.0.weight", "body.0.bias"}


class Between(ClientRule):
    """Sees the module when the visit's own training begins."""

    def __init__(self):
        self.seen = {}

    def run_training(self, model, visit, train):
        self.seen[visit.round, visit.client] = copied(model)
        train()


@pytest.mark.parametrize("aggregator", [FedProx(1.0), Scaffold()])
def test_fedreps_phases_leave_the_frozen_part_unchanged(aggregator):
    spy, between, watch = Spy(), Between(), Watch()
    rules = [FedRep(head_epochs=2), spy, between]
    federation(Decaying(), (12, 8), rules=rules, aggregator=aggregator, callbacks=[watch]).fit(2)
    for visit, middle in between.seen.items():
        before, after = spy.before[visit], spy.after[visit]
        assert_same(under("body", middle), under("body", before))
        assert_same(under("head", after), under("head", middle))
        assert not middle["head.weight"].equal(before["head.weight"])
        assert not after["body.0.weight"].equal(middle["body.0.weight"])
    assert (
        len(spy.batches[2, 0]) == watch.updates[1][0].steps == 3
    )  # the other rules saw only the second phase


def test_the_further_phases_count_their_steps_for_the_clock():
    local, data = LocalTraining(steps=5, batch_size=4), points(12)
    counts = [rule.extra_steps(data, local) for rule in (FedRep(), Ditto(), Ditto(epochs=2), FineTune())]
    assert counts == [30, 5, 6, 0]


def test_ditto_starts_from_the_model_first_received_and_until_then_scores_the_global_one():
    spy, options = Spy(), {"sampler": Cohorts([[0], [1]]), "local": {"steps": 1, "batch_size": 20}}
    result = federation(Net(norm=True), rules=[Ditto(), spy], **options).fit(2)
    assert_same(copied(result.client_model(2)), copied(result.model))
    # One step on all its data, from where the pull is zero, is the shared model's step too.
    torch.testing.assert_close(copied(result.client_model(1)), spy.after[2, 1])


def test_ditto_without_a_pull_is_training_alone():
    options = {"local": {"epochs": 2, "batch_size": 20}}
    ours = federation(Net(norm=True), rules=[Ditto(strength=0.0)], **options).fit(3)
    alone = federation(Net(norm=True), aggregator=Local(), **options).fit(3)
    torch.testing.assert_close(client_models(ours), client_models(alone), atol=1e-5, rtol=0)


def test_dittos_model_has_its_own_extra_state_and_may_hold_an_infinite_mask():
    model = Shared(Namespace(lr=0.05))
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    own = federation(model, rules=[Ditto(epochs=3)]).fit(2).client_model(0)
    assert (own.seen, own.mask[1]) == (2 * 3 * 3, -math.inf)


@pytest.mark.parametrize("send_frozen", [True, False])
def test_ditto_and_moon_store_no_frozen_backbone(send_frozen):
    model, watch = Net(), Watch(lambda round: round.run.store.get(0))
    model.body.requires_grad_(False)
    result = federation(model, rules=[Ditto(), Moon()], callbacks=[watch], send_frozen=send_frozen).fit(2)
    assert (
        set(watch.seen[-1]["ditto"]["tensors"]) == set(watch.seen[-1]["moon"]) == {"head.weight", "head.bias"}
    )
    assert_same(copied(result.client_model(0).body), copied(model.body))


def test_fine_tuning_a_head_uses_the_modules_own_rate_and_leaves_the_rest():
    local = {"schedule": lambda done: 0.5 * (done == 0), "batch_size": 20}
    with pytest.warns(UserWarning, match="changed no weight"):
        result = federation(rules=[FineTune(head="head")], local=local).fit(2)
    model, (x, y) = result.model, points(12).tensors
    (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(x), y), model.head.weight)
    own = result.client_model(0)
    close(own.head.weight.detach(), (model.head.weight - 0.1 * gradient).detach(), 1e-6)
    assert_same(copied(own.body), copied(model.body))
    assert all(parameter.requires_grad for parameter in own.parameters())


@pytest.mark.parametrize(("kind", "affine"), [(FedPer, True), (FedBN, True), (FedBN, False)])
def test_an_unseen_client_trains_only_the_private_tensors(kind, affine):
    model, watch = Decaying(), Watch()
    if kind is FedBN:
        model.body[1] = nn.BatchNorm1d(6, affine=affine)
    local = {"epochs": 2, "batch_size": 20, "schedule": lambda done: 0.5}
    result = federation(model, rules=[kind()], unseen_data=UNSEEN, callbacks=[watch], local=local).fit(2)
    model.load_state_dict(dict(watch.weights[-1]), strict=False)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in watch.weights[-1])
    optimizer, (adaptation, test) = model.configure_optimizers(), UNSEEN[0]
    for _ in range(2):
        optimizer.zero_grad()
        if (loss := model.training_step(adaptation.tensors, 0)).requires_grad:
            loss.backward()
        optimizer.step()
    close(result.metrics["unseen/loss"].iloc[-1], model.eval().training_step(test.tensors, 0).item(), 1e-5)


@EACH
def test_it_needs_labels_a_global_model_and_no_second_personal_rule(rule):
    for options, cause in (
        ({"model": encoder_model(), "make": images}, "reads none"),
        ({"aggregator": Local()}, "no global model"),
        ({"rules": [rule, FineTune()]}, "another of its kind"),
    ):
        with pytest.raises(SetupError, match=cause):
            federation(**{"model": Net(norm=True), "rules": [rule], **options}).check(1)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (FedBN, "Net has none"),
        (lambda: FedPer("haed"), "Did you mean head"),
        (lambda: FedPer(""), "no such layer"),
        (lambda: FedRep("body.2"), "no parameter to train"),
        (lambda: FineTune(head="0"), "no such layer"),
        (lambda: FedRep(head_epochs=0), "personal.head_epochs"),
        (lambda: FineTune(0), "personal.epochs"),
        (lambda: Ditto(epochs=0), "personal.epochs"),
        (lambda: Ditto(-1.0), "personal.strength"),
        (lambda: Ditto("strong"), "personal.strength"),
    ],
)
def test_bad_settings_are_refused_at_start_up(make, cause):
    with pytest.raises(SetupError, match=cause):
        federation(rules=[make()]).check(1)
