import warnings
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import flight
from flight.aggregators import FedAdam, FedDyn, FedProx, Local, Median
from flight.errors import SetupError
from flight.rules import FedEMA
from flight.runfolder.disk import bytes_per_client
from tests.tiny import (
    Net,
    assert_same,
    copied,
    encoder_model,
    federation,
    pictures,
    points,
    stored,
    untimed,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*are frozen parameters")
HEAD, BODY = 4 * (6 * 3 + 3), 4 * (4 * 6 + 6)  # bytes


class Probe(Net):
    fastest_loop = "graph"

    def __init__(self, base=0, **options):
        super().__init__(**options)
        torch.manual_seed(base)
        self.body[0] = nn.Linear(4, 6).requires_grad_(False)


class Drifting(Probe):
    """Its frozen layer follows a rule of its own, as a momentum teacher does."""

    fastest_loop = "graph"

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.body[0].bias.mul_(0.9)


class Thawing(Probe):
    def on_train_start(self):
        self.requires_grad_(True)


class OwnHead(Probe):
    private_modules = ("head",)


def scores(result):
    rows = untimed(result._run.rows)
    return [{k: v for k, v in row.items() if not k.startswith("bytes/") and "norm" not in k} for row in rows]


def assert_as_by_default(make, rounds=2):
    default, unsent = (make(send_frozen=sent).fit(rounds) for sent in (True, False))
    assert (unsent.model is None) == (default.model is None)
    if default.model is not None:
        assert_same(copied(unsent.model), copied(default.model))
    assert_same(copied(unsent.client_model(1)), copied(default.client_model(1)))
    assert scores(unsent) == scores(default)
    return default, unsent


LOOPS = [{"loop": "lightning"}, {"loop": "lean"}, {"loop": "graph", "lanes": 2}, {"stack": 2}]


@pytest.mark.parametrize("local", LOOPS, ids=str)
def test_every_loop_sends_only_what_is_trained_and_gives_the_same_model(local):
    default, unsent = assert_as_by_default(
        lambda **options: federation(Probe(dropout=0.2), local=local, **options)
    )
    for key in ("bytes/up", "bytes/down"):
        assert list(unsent.metrics[key][1:]) == [3 * HEAD] * 2
        assert list(default.metrics[key][1:]) == [3 * (HEAD + BODY)] * 2
    assert not torch.equal(unsent.model.head.weight, Probe().head.weight)


@pytest.mark.parametrize("aggregator", [FedAdam, FedDyn, FedProx, Local, Median])
def test_aggregators_give_the_same_models(aggregator):
    assert_as_by_default(lambda **options: federation(Probe(norm=True), aggregator=aggregator(), **options))


def test_buffers_are_still_sent():
    result = federation(Probe(norm=True), send_frozen=False).fit(1)
    assert result.metrics["bytes/up"][1] == 3 * (HEAD + 4 * 4 * 6 + 8)


@pytest.mark.parametrize("divergence", ["drift", "global"])
def test_a_target_network_stays_the_clients_own_and_frozen_layers_count_in_the_divergence(divergence):
    def make(**options):
        model = encoder_model()
        next(model.encoder.parameters()).requires_grad_(False)
        return federation(model, make=pictures, rules=[FedEMA(divergence=divergence)], **options)

    default, unsent = assert_as_by_default(make)
    assert unsent.metrics["bytes/up"][1] < default.metrics["bytes/up"][1]


def test_nothing_frozen_is_stored_in_a_checkpoint_or_for_a_client(tmp_path):
    run = federation(OwnHead(norm=True), send_frozen=False, output=tmp_path)
    run.fit(2)
    kept = stored(tmp_path)
    assert not any(name.startswith("body.0") for name in kept["weights"])
    assert [set(state["private"]) for state in kept["clients"].values()] == [{"head.weight", "head.bias"}] * 3
    assert bytes_per_client(run.check(2).plan) == HEAD
    assert torch.equal(kept["final"]["clients/2.safetensors"]["body.0.weight"], Probe().body[0].weight)


def test_modules_from_a_function_all_get_the_frozen_values_of_client_0():
    assert_as_by_default(lambda **options: federation(lambda client: Probe(base=client), **options))
    with pytest.raises(SetupError, match=r"Clients 0 and 1 are built with other values .* body\.0\.weight"):
        federation(lambda client: Probe(base=client), aggregator=Local(), send_frozen=False).fit(1)


@pytest.mark.parametrize(("by_function", "workers"), [(False, 1), (True, 1), (True, 2)])
def test_a_restart_keeps_the_frozen_values_with_which_the_run_began(tmp_path, by_function, workers):
    def fit(base, rounds, **options):
        model = Probe(base)
        return federation((lambda client: deepcopy(model)) if by_function else model, **options).fit(rounds)

    expected = copied(fit(0, 3).model)
    fit(0, 1, send_frozen=False, output=tmp_path)
    for base in (1, 2):  # the second finds the run finished
        with pytest.warns(UserWarning, match="began from other initial weights"):
            result = fit(base, 3, send_frozen=False, output=tmp_path, workers=workers)
        assert_same(copied(result.model), expected)
        assert_same(copied(result.client_model(2)), expected)
        assert_same(load_file(tmp_path / "model.safetensors"), dict(expected))


@pytest.mark.parametrize("sent", [True, False])
def test_a_run_is_not_continued_with_the_other_setting(tmp_path, sent):
    federation(Probe(), send_frozen=sent, output=tmp_path).fit(1)
    with pytest.raises(SetupError, match="send_frozen: was"):
        federation(Probe(), send_frozen=not sent, output=tmp_path).fit(2)


@pytest.mark.parametrize(("kind", "local"), [*((Drifting, local) for local in LOOPS), (Thawing, LOOPS[0])])
def test_a_frozen_parameter_that_changes_is_an_error(kind, local):
    with pytest.raises(SetupError, match=r"Client 0 changed the frozen parameter body\.0\.bias.* in round 1"):
        federation(kind(), local=local, send_frozen=False).fit(1)


def test_the_setting_says_when_it_has_no_effect():
    with pytest.warns(UserWarning, match="no effect: Net shares no frozen parameter"):
        federation(send_frozen=False).fit(1)


def hints(model, rounds=3, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        federation(model, **options).fit(rounds)
    return [str(warning.message) for warning in caught if "send_frozen" in str(warning.message)]


def test_the_default_points_the_setting_out_once_in_a_run(tmp_path):
    (hint,) = hints(Probe(), output=tmp_path)
    assert hint.startswith(f"{BODY} of the {BODY + HEAD} bytes")
    assert hints(Probe(), rounds=4, output=tmp_path) == []


def test_there_is_no_hint_where_the_setting_would_fail_or_save_little():
    little = Net()
    little.head.requires_grad_(False)
    assert hints(little) == hints(Drifting()) == hints(Probe(), aggregator=Local()) == []
    assert hints(Probe(), send_frozen=False) == []


def test_the_setting_reaches_the_federation_and_only_false_renames_a_run():
    plain, true, false = (
        flight.build(["model=supervised", "data.limit=50", *words])
        for words in ([], ["send_frozen=true"], ["send_frozen=false"])
    )
    assert plain.folder == true.folder != false.folder
    assert [each.federation._given.send_frozen for each in (plain, true, false)] == [True, True, False]


@pytest.mark.filterwarnings("error:Unseen clients are scored with untrained")
def test_unseen_clients_are_scored_with_the_frozen_parameters():
    unseen = [(None, points(9, seed=9))]
    _, unsent = assert_as_by_default(lambda **options: federation(Probe(), unseen_data=unseen, **options))
    assert unsent.metrics["unseen/loss"].notna().all()
