import math

import pytest
import torch
from torch.nn import functional as F

from flight import SetupError
from flight.aggregators import Local, Scaffold
from flight.functional import moon_loss
from flight.models import Backbone, Supervised
from flight.rules import FedBN, Moon
from tests.scripted import Cohorts, Lose, Watch, close
from tests.tiny import Net, Spy, assert_same, copied, federation, images, outcome


class Graphed(Net):
    fastest_loop = "graph"


def test_the_loss_is_the_cross_entropy_of_the_two_cosines():
    z, near, far = torch.randn(3, 5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    logits = torch.stack([F.cosine_similarity(z, near), F.cosine_similarity(z, far)], dim=1) / 0.2
    close(moon_loss(z, near, far, 0.2), F.cross_entropy(logits, torch.zeros(5, dtype=torch.long)), 1e-12)
    with pytest.raises(SetupError, match="shapes"):
        moon_loss(z, near[:1], far)


def test_equal_references_give_log_2_and_no_gradient():
    z, other = torch.randn(5, 4, requires_grad=True), torch.randn(5, 4)
    (loss := moon_loss(z, other, other)).backward()
    assert loss.item() == pytest.approx(math.log(2))
    assert not z.grad.any()


def test_mu_zero_is_fedavg_even_with_dropout_and_batchnorm():
    ours, plain = (
        federation(Net(norm=True, dropout=0.3), rules=rules).fit(3) for rules in ([Moon(mu=0.0)], [])
    )
    assert_same(copied(ours.model), copied(plain.model))
    for key in ("train/loss", "bytes/total"):
        assert ours.metrics[key].equals(plain.metrics[key])


def test_the_term_compares_with_the_model_received_and_the_last_accepted_one():
    class LoseOnce(Lose):
        def transform_updates(self, updates, round):
            return super().transform_updates(updates, round) if round.number == 2 else updates

    spy, watch = Spy(), Watch()
    options = {"sampler": Cohorts([[0, 1], [0, 1], [0, 2]]), "callbacks": [LoseOnce([0]), watch]}
    federation(Net(norm=True), rules=[Moon(3.0, 0.2), spy], local={"steps": 1}, **options).fit(3)
    ((x, y),) = spy.batches[3, 0]

    def model(tensors, training):
        net = Net(norm=True).train(training)
        net.load_state_dict(tensors)
        return net

    received, previous = spy.before[3, 0], spy.after[1, 0]
    features = [model(*own).body(x) for own in ((received, True), (received, False), (previous, False))]
    metrics = watch.updates[2][0].metrics
    close(metrics["train/moon_loss"], moon_loss(*features, 0.2).item(), 1e-6)
    close(metrics["train/loss"], F.cross_entropy(model(received, True)(x), y).item(), 1e-6)
    assert "train/moon_loss" not in watch.updates[2][2].metrics
    assert spy.after[3, 0]["body.1.num_batches_tracked"] == received["body.1.num_batches_tracked"] + 1


def test_the_loops_agree_in_every_bit_beside_other_methods():
    def run(**local):
        parts = {"rules": [Moon(), FedBN()], "aggregator": Scaffold(), "clients_per_round": 2}
        result = federation(Graphed(norm=True, dropout=0.2), local=local, **parts).fit(4)
        return [copied(result.client_model(0)), result.metrics["train/moon_loss"].dropna().tolist()]

    lean = run()
    assert lean[1]
    assert_same(run(loop="lightning"), lean)
    assert_same(run(loop="graph", lanes=2), lean)


def test_the_built_in_classifier_works_in_bfloat16_under_every_loop():
    def run(loop):
        torch.manual_seed(0)
        model = Supervised(Backbone("cnn", channels=1, size=8, widths=[3, 4]), 3)
        parts = {"rules": [Moon()], "precision": "bf16-mixed", "local": {"loop": loop, "accumulate": 2}}
        return outcome(federation(model, (8, 12), images, **parts).fit(2))

    lean = run("lean")
    assert_same(run("lightning"), lean)
    assert_same(run("graph"), lean)


def test_an_infinite_mask_is_no_divergence():
    model = Net()
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    assert federation(model, rules=[Moon()]).fit(2).metrics["train/moon_loss"][2] > 0


class Bypassing(Net):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.head(self.body(batch[0])), batch[1])


class Twice(Net):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]) + self(-batch[0]), batch[1])


@pytest.mark.parametrize(("model", "calls"), [(Bypassing, "0 and 1"), (Twice, "2 and 2")])
def test_a_step_with_other_calls_is_refused_in_round_1(model, calls):
    with pytest.raises(SetupError, match=f"made {calls} such calls"):
        federation(model(), rules=[Moon()]).fit(1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rules": [Moon(head="haed")]}, "Did you mean head"),
        ({"rules": [Moon(), Moon()]}, "another of its kind"),
        ({"aggregator": Local()}, "no global model"),
        ({"local": {"stack": 2}}, "Moon"),
        ({"local": {"compile": True}}, "Moon"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(options, cause):
    with pytest.raises(SetupError, match=cause):
        federation(**{"rules": [Moon()], **options}).check(1)
