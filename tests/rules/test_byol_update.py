import pytest
import torch
from lightning import LightningModule
from torch import nn

from flight import LocalTraining, SetupError, Visit, Weights
from flight.aggregators import Local
from flight.models import BYOL, Backbone, MoCo, Optimizer, SimCLR, SimSiam, Supervised, VICReg
from flight.rules import BYOLUpdate, FedEMA, FedU
from flight.rules.blending import divergence
from flight.rules.byol_update import STATE
from tests.references import cases
from tests.scripted import Cohorts, Watch, close, vector
from tests.tiny import Spy, assert_same, copied, encoder_model, federation, pictures, under

ROLES = {"online": "encoder", "target": "target", "predictor": "predictor"}


def tensors(values):
    return {name: vector(value) for name, value in values.items()}


@cases("fedema", "divergence")
def test_divergences_match_the_reference(case):
    a, b = tensors(case["weights_a"]), tensors(case["weights_b"])
    kernels = {name: a[name] for name in case["main_path_conv_names"]}
    assert divergence(a, b, "l2") == pytest.approx(case["l2"], abs=1e-12)
    assert divergence(kernels, b, "conv_mean") == pytest.approx(case["conv_mean"], abs=1e-12)


def check_update(rule, case, scaler=None, missed=False):
    """Let a client end a visit with the case's local weights, then receive its global ones."""
    model = encoder_model()
    model.encoder, model.target, model.predictor = (
        nn.Linear(*shape).double() for shape in [(2, 2), (2, 2), (3, 1)]
    )
    rule.prepare(model)
    rule._compared = ["weight"]

    def load(weights, roles):
        for role in roles:
            getattr(model, ROLES[role]).load_state_dict(tensors(weights[role]))

    visit = Visit(0, 1, 0, None, Weights.of(model), {}, {}, LocalTraining(), (0, 1), torch.device("cpu"))
    load(case["local_weights"], ROLES)
    rule.on_send(model, visit)
    own = {key: tensors_copied(value) for key, value in visit.state[STATE].items()}
    visit.state[STATE] = {
        **own,
        "divergence": case.get("divergence"),
        **({"scaler": scaler} if scaler else {}),
    }
    load(case["global_weights"], ROLES if model.target_is_shared else ["online", "predictor"])
    visit.round = 3 if missed else 2
    with torch.no_grad():
        rule.on_receive(model, visit)
    for role, expected in case["updated_weights"].items():
        for name, value in getattr(model, ROLES[role]).state_dict().items():
            close(value, expected[name], 1e-10)
    return visit.recorder.results().get("update/blend")


def tensors_copied(value):
    return {name: t.detach().clone() for name, t in value.items()} if isinstance(value, dict) else value


@cases("fedema", "fedema_constant")
def test_fedema_with_a_constant_scaler_matches_the_reference(case):
    assert check_update(FedEMA(scaler=case["lambda"]), case) == pytest.approx(case["mu"])


@cases("fedema", "fedema_autoscaler")
def test_the_autoscaler_matches_the_reference(case):
    rule, state = FedEMA(tau=case["tau"]), {STATE: {"scaler": None, "divergence": case["first_divergence"]}}
    for later in case["later_rounds"]:
        assert rule.after_aggregate(state, 0, None)["update/scaler"] == pytest.approx(case["lambda"])
        state[STATE]["divergence"] = later["divergence"]
        missed = later["last_trained_round"] != later["round"] - 1
        assert missed == later["reset_to_global"]
        assert check_update(rule, later, state[STATE]["scaler"], missed) == pytest.approx(later["mu"] or 0)


@cases("fedema", "fixed_ema", "dapu", "replace")
def test_the_other_rules_match_the_reference(case):
    if case["kind"] == "fixed_ema":
        shares = {f"{part}_share": case[f"{part}_local_share"] for part in ("encoder", "predictor")}
        rule = BYOLUpdate("ema", "ema", **shares)
    elif case["kind"] == "dapu":
        rule = FedU(case["threshold"])
    else:
        rule = BYOLUpdate(
            case["update_encoder"], case["update_predictor"], aggregate_encoder=case["aggregate_encoder"]
        )
    assert check_update(rule, case) is None


def run(rule, cohorts, model=None, **options):
    spy, watch = Spy(), Watch()
    model, sampler = model or encoder_model(), Cohorts(cohorts)
    made = federation(
        model, [8, 12], pictures, sampler=sampler, rules=[rule, spy], callbacks=[watch], **options
    )
    return made.fit(len(cohorts)), spy, watch.weights


class Bare(LightningModule):
    """A user's encoder whose layers have none of the usual names, with a mask and a teacher."""

    auxiliary_modules = ("teacher",)

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Conv2d(2, 2, 3), nn.Flatten(), nn.Linear(32, 3))
        self.teacher = nn.Conv2d(1, 2, 3).requires_grad_(False)
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))

    def on_weights_received(self, first):
        if first:
            self.teacher.load_state_dict(self.net[0].state_dict())

    def training_step(self, batch, batch_idx):
        return (self.net(batch[0]) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.1)


class OwnBYOL(LightningModule):
    """BYOL's layers and steps in a class that flight does not know."""

    auxiliary_modules = ("target",)
    views, loss, training_step = BYOL.views, BYOL.loss, BYOL.training_step
    configure_optimizers, stop_gradient = BYOL.configure_optimizers, True

    def __init__(self, like):
        super().__init__()
        self.encoder, self.predictor, self.target = like.encoder, like.predictor, like.target
        self.augment, self.make_optimizer = like.augment, like.make_optimizer


@pytest.mark.parametrize(
    "rule",
    [FedEMA, lambda: FedEMA(divergence="global", norm="l2"), lambda: FedU(0), lambda: BYOLUpdate("both")],
)
def test_a_users_own_byol_gets_the_bits_of_flights(rule):
    cohorts = [[0, 1], [0], [0, 1]]
    own, built_in = (
        run(rule(), cohorts, model) for model in (OwnBYOL(encoder_model()), encoder_model(ema=False))
    )
    assert_same(own[1].after, built_in[1].after)


def test_a_users_module_is_blended_whole_and_greeted_anew_after_a_missed_round():
    result, spy, aggregates = run(FedEMA(), [[0, 1], [0], [1]], Bare())
    kernels = ("net.0.weight", "net.1.weight")
    drift = sum((spy.after[1, 0][name] - spy.before[1, 0][name]).norm().item() for name in kernels) / 2
    assert result.metrics["client/0/update/divergence"][1] == pytest.approx(drift, rel=1e-5)
    for name, own in under("net", spy.after[1, 0]).items():
        expected = 0.7 * own + 0.3 * aggregates[0][f"net.{name}"]
        torch.testing.assert_close(spy.before[2, 0][f"net.{name}"], expected)
    assert_same(under("teacher", spy.before[2, 0]), under("teacher", spy.after[1, 0]))
    assert_same(under("teacher", spy.before[3, 1]), under("net.0", aggregates[1]))


@pytest.mark.parametrize(("kind", "kept"), [(SimCLR, "encoder.projector."), (SimSiam, "predictor.")])
def test_fedu_keeps_the_predictor_or_else_the_projector_of_a_client_that_diverged(kind, kept):
    for threshold in (0, 100):
        _, spy, aggregates = run(FedU(threshold), [[0, 1]] * 2, encoder_model(kind))
        for name, value in spy.before[2, 0].items():
            source = spy.after[1, 0] if name.startswith(kept) and not threshold else aggregates[0]
            assert torch.equal(value, source[name]), name


def test_mocos_key_encoder_starts_from_the_blended_encoder():
    _, spy, aggregates = run(FedEMA(), [[0, 1]] * 2, encoder_model(MoCo, queue=8))
    start, name = spy.before[2, 0], "encoder.projector.weight"
    torch.testing.assert_close(start[name], 0.7 * spy.after[1, 0][name] + 0.3 * aggregates[0][name])
    assert_same(under("target", start), under("encoder", start))


@pytest.mark.parametrize("kind", [BYOL, SimSiam, VICReg])
@pytest.mark.parametrize("norm", ["conv_mean", "l2"])
@pytest.mark.parametrize("against", ["drift", "global"])
def test_a_real_run_follows_fedemas_equations(against, norm, kind):
    result, spy, aggregates = run(FedEMA(divergence=against, norm=norm), [[0, 1]] * 3, encoder_model(kind))
    names = [name for name, p in result.model.named_parameters() if name.startswith("encoder.")]

    def distance(round):
        other = spy.before[round, 0] if against == "drift" else aggregates[round - 1]
        gaps = [spy.after[round, 0][name] - other[name] for name in names]
        if norm == "l2":
            return torch.cat([gap.flatten() for gap in gaps]).norm().item()
        return sum(gap.norm().item() for gap in gaps if gap.ndim == 4) / 2

    for round, share in ((2, 0.7), (3, min(0.7 * distance(2) / distance(1), 1))):
        assert result.metrics["client/0/update/blend"][round] == pytest.approx(share, rel=1e-5)
        assert result.metrics["client/0/update/divergence"][round] == pytest.approx(distance(round), rel=1e-5)
        own = spy.after[round - 1, 0]
        for name, value in spy.before[round, 0].items():
            blended = value.is_floating_point() and not name.startswith("target.")
            expected = share * own[name] + (1 - share) * aggregates[round - 2][name] if blended else own[name]
            torch.testing.assert_close(value, expected)


@pytest.mark.parametrize("selective", [True, False])
def test_a_returning_client_keeps_its_scaler_and_is_reset_only_under_the_selective_rule(selective):
    result, spy, aggregates = run(FedEMA(selective=selective), [[0], [1], [0]], cache_mb=0)
    metrics = result.metrics
    assert metrics["client/0/update/scaler"][3] == metrics["client/0/update/scaler"][1]
    assert metrics["client/0/update/blend"][3] == pytest.approx(0 if selective else 0.7)
    expected = under("encoder", aggregates[1]) if selective else under("target", spy.after[1, 0])
    assert_same(under("target", spy.before[3, 0]), expected)
    assert_same(under("target", spy.before[2, 1]), under("encoder", aggregates[0]))


def test_zero_divergence_leaves_the_scaler_unset():
    model = encoder_model(optimizer=lambda parameters: Optimizer(lr=1e-30)(parameters))
    metrics = run(FedEMA(), [[0, 1]] * 2, model)[0].metrics
    assert metrics["update/divergence"][1] == metrics["update/blend"][2] == 0
    assert "update/scaler" not in metrics


def test_a_constant_scaler_is_really_used_also_on_the_predictor_alone():
    result, spy, aggregates = run(BYOLUpdate("online", "fedema", scaler=0.8), [[0, 1]] * 2)
    share = 0.8 * result.metrics["client/0/update/divergence"][1]
    name = "predictor.0.weight"
    torch.testing.assert_close(
        spy.before[2, 0][name], torch.lerp(aggregates[0][name], spy.after[1, 0][name], share)
    )
    assert_same(under("encoder", spy.before[2, 0]), under("encoder", aggregates[0]))


def test_an_aggregated_target_is_what_is_scored_and_what_clients_take():
    knn = (pictures(12), pictures(6, 1))
    result, spy, aggregates = run(BYOLUpdate(aggregate_encoder="target"), [[0, 1]] * 2, knn_data=knn)
    assert_same(under("encoder", spy.before[2, 0]), under("target", aggregates[0]))
    assert_same(under("target", spy.before[2, 0]), under("target", spy.after[1, 0]))
    assert_same(copied(result.model.backbone), under("target.backbone", aggregates[1]))
    assert result.metrics["knn/top1"].notna().all()


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: FedEMA(scaler=0.8, tau=0.7), "only one"),
        (lambda: BYOLUpdate("fedema", aggregate_encoder="target"), "aggregate_encoder=online"),
        (lambda: BYOLUpdate(tau=0.5), "no effect"),
        (lambda: run(BYOLUpdate("both"), [[0]], encoder_model(SimCLR)), "SimCLR lacks"),
        (lambda: run(BYOLUpdate(aggregate_encoder="target"), [[0]], encoder_model(MoCo)), "needs a BYOL"),
        (lambda: run(FedEMA(), [[0]], Supervised(encoder_model().backbone, 3)), "is a classifier"),
        (lambda: run(FedU(), [[0]], Bare()), "Bare has none"),
        (lambda: run(FedU(), [[0]], encoder_model(predictor="none")), "has none"),
        (lambda: run(FedEMA(), [[0]], BYOL(Backbone("mlp", channels=1, size=8))), "no convolutions"),
        (lambda: run(FedEMA(), [[0]], aggregator=Local()), "no global model"),
    ],
)
def test_combinations_that_make_no_sense_are_refused(attempt, message):
    with pytest.raises(SetupError, match=message):
        attempt()
