"""An absurd value is refused before anything is started or allocated."""

import pytest

import flight
from flight import LocalTraining, SetupError
from flight.evaluation import EarlyStopping
from flight.models import BYOL, Backbone, MoCo, Optimizer, Supervised
from tests.tiny import encoder_model, federation

HUGE = 10**14  # more than any machine could even reserve


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: federation(workers=10**5), "workers"),
        (lambda: federation(threads=10**5), "threads"),
        (lambda: federation(seed=10**100), "seed"),
        (lambda: federation(output="x" * 300), "output"),
        (lambda: federation().check(HUGE), "rounds"),
        (lambda: LocalTraining(epochs=HUGE), "local.epochs"),
        (lambda: LocalTraining(batch_size=10**30), "local.batch_size"),
        (lambda: LocalTraining(lanes=HUGE), "local.lanes"),
        (lambda: LocalTraining(stack=HUGE), "local.stack"),
        (lambda: Optimizer(lr=1e300), "local.lr"),
        (lambda: Optimizer(weight_decay=10**400), "local.weight_decay"),
        (lambda: Backbone("cnn", widths=[HUGE]), "backbone.widths"),
        (lambda: Backbone("mlp", size=10**7), "data.size"),
        (lambda: BYOL(Backbone(), hidden=HUGE), "model.hidden"),
        (lambda: encoder_model(MoCo, queue=HUGE), "model.queue"),
        (lambda: Supervised(Backbone(), HUGE), "classes"),
        (lambda: flight.build([f"rounds={HUGE}"]), "rounds"),
        (lambda: flight.build(["output=" + "x" * 300]), "output"),
        (lambda: flight.build(["data.size=4096"]).clients, "data.size"),
    ],
)
def test_it_is_named(make, name):
    with pytest.raises(SetupError, match=name):
        make()


def test_large_values_that_have_a_meaning_are_kept():
    federation(seed=2**128, local={"batch_size": 10**12}).fit(1)
    federation(callbacks=[EarlyStopping("train/loss")]).check(HUGE)
