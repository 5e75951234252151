"""FedDecorr and the client-id loss."""

import pytest
import torch
from torch.nn import functional as F

from flight import SetupError
from flight.aggregators import Local
from flight.functional import client_id_loss, feddecorr_loss
from flight.models import BYOL, SimCLR, Supervised
from flight.rules import ClientID, FedDecorr
from tests.tiny import Net, Spy, assert_same, copied, encoder_model, federation, images, outcome, under

HEAD = "added_layers.client_id"


class Decorrelating(Net):
    def training_step(self, batch, batch_idx):
        h = self.body(batch[0])
        correlations = torch.corrcoef(h.T)[~torch.eye(6, dtype=torch.bool)] * (len(h) - 1)
        return F.cross_entropy(self.head(h), batch[1]) + 0.3 * correlations.square().mean() / len(h)


def test_feddecorr_trains_a_users_classifier_as_if_it_had_the_term():
    ruled, own = federation(rules=[FedDecorr(0.3)]).fit(1), federation(Decorrelating()).fit(1)
    torch.testing.assert_close(copied(ruled.model), copied(own.model), atol=1e-4, rtol=0)
    total = ruled.metrics["train/loss"][1] + 0.3 * ruled.metrics["train/feddecorr_loss"][1]
    assert total == pytest.approx(own.metrics["train/loss"][1], rel=1e-4)


@pytest.mark.parametrize("shape", [(1, 3), (3, 1)])
def test_one_row_or_column_has_no_correlation(shape):
    h = torch.randn(shape, requires_grad=True)
    (loss := feddecorr_loss(h)).backward()
    assert loss == 0
    assert not h.grad.any()


@pytest.mark.parametrize("kind", [BYOL, SimCLR])
def test_feddecorr_averages_over_the_views_and_client_id_sums(kind):
    views = torch.rand(4, 2, 1, 8, 8, generator=torch.Generator().manual_seed(1))
    spy, rules = Spy(), [FedDecorr(), ClientID(temperature=0.5, hidden=5)]
    result = federation(
        encoder_model(kind), [4, 4], lambda *_: [((a, b), 0) for a, b in views], rules=[*rules, spy]
    ).fit(1)
    model, (x1, x2) = result.model.train(), views.unbind(1)
    model.load_state_dict(spy.before[1, 0])
    hs = model.backbone(torch.cat([x1, x2])).chunk(2) if kind is SimCLR else [*map(model.backbone, (x1, x2))]
    head, metrics = model.get_submodule(HEAD), result.metrics.loc[1]
    assert metrics["train/feddecorr_loss"] == pytest.approx(sum(map(feddecorr_loss, hs)).item() / 2, rel=1e-4)
    terms = [client_id_loss(head.projector(h), head.prototypes, client, 0.5) for h in hs for client in (0, 1)]
    assert metrics["train/client_id_loss"] == pytest.approx(sum(terms).item() / 2, rel=1e-4)


def test_both_rules_are_replayed_on_a_supervised_model():
    def run(loop):
        model, rules = Supervised(encoder_model().backbone, 3), [FedDecorr(), ClientID(hidden=5)]
        return outcome(federation(model, make=images, local={"loop": loop}, rules=rules).fit(2))

    assert_same(run("graph"), run("lightning"))


@pytest.mark.parametrize("shared", [("",), ("body",)])
def test_the_head_is_seeded_shared_and_counted_and_a_client_moves_only_its_own_prototype(shared):
    model, spy = Net(), Spy()
    model.shared_modules = shared

    def head(seed):
        return under(HEAD, copied(federation(model, rules=[ClientID()], seed=seed).fit(0).client_model(0)))

    result = federation(model, rules=[ClientID(), spy]).fit(2)
    assert_same(under(HEAD, spy.before[1, 2]), head(0))
    assert not torch.equal(head(0)["prototypes"], head(1)["prototypes"])
    assert_same(under(HEAD, spy.before[2, 0]), under(HEAD, spy.before[2, 1]))
    for client in range(3):
        moved = spy.after[1, client][f"{HEAD}.prototypes"] != spy.before[1, client][f"{HEAD}.prototypes"]
        assert moved.any(dim=1).tolist() == [row == client for row in range(3)]
    more = result.metrics["bytes/up"][1] - federation(model).fit(1).metrics["bytes/up"][1]
    assert more == 3 * sum(tensor.nbytes for tensor in head(0).values())
    assert not hasattr(model, "added_layers")


class Choosy(Net):
    def configure_optimizers(self):
        return torch.optim.SGD([*self.body.parameters(), *self.head.parameters()], 0.1)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: federation(sizes=[8], rules=[ClientID()]).check(1), "only one"),
        (lambda: federation(rules=[ClientID()], aggregator=Local()).check(1), "no global model"),
        (lambda: federation(Choosy(), rules=[ClientID()]).fit(1), "leaves out the head"),
        (lambda: federation(rules=[ClientID(width=5)]).fit(1), "width=6"),
        (lambda: federation(rules=[FedDecorr(), FedDecorr()]).check(1), "another of its kind"),
        (lambda: FedDecorr(-1), "rules.feddecorr.weight"),
        (lambda: client_id_loss(torch.ones(2, 3), torch.ones(2, 3), 2), "client=2"),
    ],
)
def test_what_cannot_work_is_refused(attempt, message):
    with pytest.raises(SetupError, match=message):
        attempt()
