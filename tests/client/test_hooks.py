"""A rule's extra loss, further phases, replies and say in the scored model."""

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from flight import Callback, ClientRule, RunError, SetupError
from tests.tiny import Net, assert_same, copied, federation, outcome, points

LOOPS = ["lightning", "lean"]


class Replayable(Net):
    fastest_loop = "graph"


class SmallFeatures(ClientRule):
    fastest_loop = "graph"

    def watches(self, model):
        return [model.head]

    def extra_loss(self, model, batch, visit):
        (call,) = visit.calls[model.head]
        visit.log("train/term", term := call.args[0].square().mean())
        return term


class WithTerm(Net):
    def training_step(self, batch, batch_idx):
        features = self.body(batch[0])
        loss = F.cross_entropy(self.head(features), batch[1])
        self.log("loss", loss)
        return loss + features.square().mean()


@pytest.mark.parametrize("loop", [*LOOPS, "graph"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_an_extra_loss_trains_as_if_the_module_had_it_and_stays_out_of_the_logged_loss(loop, precision):
    local = {"loop": loop, "accumulate": 2}
    ruled = federation(
        Replayable(dropout=0.3), local=local, rules=[SmallFeatures()], precision=precision
    ).fit(2)
    own = federation(WithTerm(dropout=0.3), local={"accumulate": 2}, precision=precision).fit(2)
    assert_same(copied(ruled.model), copied(own.model))
    assert ruled.metrics["train/loss"][2] == pytest.approx(own.metrics["train/loss"][2])
    assert ruled.metrics["train/term"][2] > 0


class Manual(Net):
    automatic_optimization = False


class Aside(ClientRule):
    """Trains in two further phases, and undoes them."""

    def run_training(self, model, visit, train):
        self.detour(model, visit)
        train()
        self.detour(model, visit)

    def detour(self, model, visit):
        before = copied(model)
        visit.log("aside", visit.train("aside", epochs=2)["train/loss"])
        assert not torch.equal(model.head.weight, before["head.weight"])
        model.load_state_dict(before)


@pytest.mark.parametrize(
    ("model", "local", "rule", "message"),
    [
        (Manual, {"loop": "lightning"}, SmallFeatures, "optimises manually"),
        (Net, {"compile": True}, SmallFeatures, "compiling hides"),
        (Net, {"stack": 2}, SmallFeatures, "SmallFeatures has its own extra_loss"),
        (Net, {"stack": 2}, Aside, "Aside has its own run_training"),
        (Replayable, {"loop": "graph"}, Aside, "Aside trains in phases"),
    ],
)
def test_what_a_loop_cannot_give_a_rule_is_refused(model, local, rule, message):
    with pytest.raises(SetupError, match=message):
        federation(model(), local=local, rules=[rule()]).check(1)


@pytest.mark.parametrize("loop", LOOPS)
def test_further_phases_leave_the_visits_own_training_as_it_was(loop):
    def run(*rules):
        model, local = Net(dropout=0.5, norm=True, momentum=0.9), {"loop": loop, "keep_optimizer": True}
        return federation(model, local=local, rules=[*rules, SmallFeatures()]).fit(2)

    plain, phased = run(), run(Aside())
    assert_same(copied(phased.model), copied(plain.model))
    for key in ("train/loss", "train/term"):
        assert phased.metrics[key][2] == plain.metrics[key][2]


class Updates(Callback):
    def __init__(self):
        self.seen = []

    def on_update(self, update, round):
        self.seen.append((update.round, update.steps, update.examples, update.replies))


class Cut(ClientRule):
    fastest_loop = "graph"

    def __init__(self, value=1.0):
        self.value = value

    def on_receive(self, model, visit):
        visit.limit = 4

    def on_send(self, model, visit):
        visit.reply("rates", visit.rates)
        visit.reply("vector", torch.full((5,), self.value))


@pytest.mark.parametrize("local", [*({"loop": loop} for loop in [*LOOPS, "graph"]), {"stack": 2}])
def test_a_visit_that_is_cut_short_takes_the_first_steps_of_its_plan_and_replies(local):
    updates, local = Updates(), {**local, "epochs": 2, "schedule": "linear"}
    result = federation(Replayable(), [12, 4], local=local, rules=[Cut()], callbacks=[updates]).fit(1)
    assert [seen[:3] for seen in updates.seen] == [(1, 4, 16), (1, 2, 8)]
    assert updates.seen[0][3]["rates"] == pytest.approx([0.1 * (1 - step / 6) for step in range(4)])
    assert result.metrics["bytes/up"][1] - result.metrics["bytes/down"][1] == 2 * 5 * 4


def test_a_reply_that_is_not_finite_rejects_the_update():
    with pytest.raises(RunError, match="NaN or infinity"):
        federation(rules=[Cut(float("nan"))]).fit(1)


class Tune(ClientRule):
    def personalize(self, model, visit):
        visit.train("tune", epochs=3, scheduled=False)


@pytest.mark.parametrize("local", [{"loop": "lightning"}, {"stack": 2}])
def test_personalised_models_are_scored_saved_and_handed_out_and_training_is_unchanged(local, tmp_path):
    tests = [points(50, seed) for seed in (7, 8, 9)]

    def run(*rules, **options):
        model = Net(dropout=0.3, norm=True)
        return federation(model, local=local, rules=rules, client_test_data=tests, **options).fit(2)

    plain = run()
    for tuned in (run(Tune(), output=tmp_path), run(Tune(), output=tmp_path)):
        assert_same(outcome(tuned)["model"], outcome(plain)["model"])
        own, (x, y) = tuned.client_model(1), tests[1].tensors
        loss = tuned.metrics["client/1/test/loss"][2]
        assert loss == pytest.approx(F.cross_entropy(own(x), y).item(), rel=1e-5)
        assert loss != plain.metrics["client/1/test/loss"][2]
        assert_same(load_file(tmp_path / "clients" / "1.safetensors"), copied(own))
        assert_same(load_file(tmp_path / "model.safetensors"), copied(plain.model))
