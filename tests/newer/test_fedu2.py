import pytest

from flight import SetupError
from flight.aggregators import FedAvg, FedU2, FedU2Client
from flight.functional import fedu2_loss
from flight.models import BYOL, SimCLR
from tests.newer.runs import model_of, run_of
from tests.scripted import Watch, close, last, scripted
from tests.tiny import assert_same, copied, encoder_model, federation


def test_the_step_ignores_sizes_and_lengths_and_buffers_get_the_mean():
    sent = [{"delta": [3.0, 0.0], "variance": [2.0]}, {"delta": [0.0, 0.004], "variance": [6.0]}]
    result = scripted(lambda _, client: sent[client], [6, 2], [1.0, 1.0], aggregator=FedU2(2.0, weight=0))
    close(result.model.w, [3.0, 3.0])
    close(result.model.variance, [3.0])
    close(last(result, "fedu2/step_norm"), 8**0.5)
    close(last(result, "fedu2/mean_delta_norm"), (2.25**2 + 0.001**2) ** 0.5)


@pytest.mark.parametrize("model", [model_of("fedu2"), encoder_model(BYOL)], ids=["its own", "byol"])
def test_the_term_covers_two_views_with_fresh_draws_and_as_many_anchors_as_rows(model, monkeypatch):
    calls, watch = [], Watch()
    monkeypatch.setattr(
        "flight.aggregators.fedu2.fedu2_loss", lambda *args: calls.append(args) or fedu2_loss(*args)
    )
    run_of("fedu2", model, sizes=(6, 30), local={"steps": None, "batch_size": 6}, callbacks=[watch]).fit(1)
    assert [update.steps for update in watch.updates[0].values()] == [
        1,
        5,
    ]  # a small client gets no more epochs
    assert [[tuple(each.shape) for each in call] for call in calls] == [
        [(6, 4), (6, 4), (6, 4), (6, 6, 4)]
    ] * 12
    assert len({float(each.sum()) for call in calls for each in call[1:]}) == 36
    close(
        watch.updates[0][0].metrics["train/fedu2_loss"], fedu2_loss(*calls[0]) + fedu2_loss(*calls[1]), 1e-5
    )


def test_the_term_joins_the_loss_with_its_weight():
    def delta(weight):
        options = {"aggregator": FedAvg(), "rules": [FedU2Client(weight)], "callbacks": [watch := Watch()]}
        run_of("fedu2", local={"steps": 1}, **options).fit(1)
        return watch.updates[0][0].delta

    plain, once, twice = map(delta, (0.0, 0.5, 1.0))
    assert (once - plain).norm() > 0.01
    close(twice - plain, 2 * (once - plain), 1e-5)


def test_without_the_rotation_loss_the_model_is_simclr():
    models = model_of("fedu2", rotation=False), encoder_model(SimCLR)
    assert_same(*(copied(run_of("fedu2", model).fit(1).model) for model in models))


def test_the_rotation_head_learns_from_its_loss():
    result = run_of("fedu2", model := model_of("fedu2"), aggregator=FedAvg()).fit(1)
    assert (result.model.rotation.weight - model.rotation.weight).norm() > 0.003  # more than decay gives
    assert last(result, "train/rotation_loss") > 0


def test_the_term_is_added_once_and_needs_a_projector():
    with pytest.raises(SetupError, match=r"aggregator=fedu2 or rules=\[fedu2\]"):
        run_of("fedu2", rules=[FedU2Client()]).check(1)
    with pytest.raises(SetupError, match="projector"):
        federation(aggregator=FedU2()).check(1)
