from torch import nn

from flight import Callback
from flight.aggregators import Median
from flight.core.contracts import Encodes, HasBackbone, Traits, offers, traits
from flight.evaluation import EarlyStopping
from flight.faults import IPM, SignFlip
from flight.rules import BYOLUpdate
from tests.tiny import Net, assert_same, copied, encoder_model, federation, points


def test_a_plain_module_has_the_default_traits_and_a_rule_may_change_them():
    assert traits(Net()) == Traits(True, 1, None, None, ("",), (), ())
    model = encoder_model()
    found = traits(model)
    assert (found.uses_labels, found.smallest_batch, found.auxiliary_modules) == (False, 2, ("target",))
    BYOLUpdate(aggregate_encoder="target").prepare(model)
    assert traits(model).auxiliary_modules == ()


def test_submodules_and_methods_count_as_abilities():
    model = nn.Module()
    assert not offers(model, HasBackbone)
    assert not offers(model, Encodes)
    model.backbone, model.encode = nn.Linear(1, 1), nn.Identity()
    assert offers(model, HasBackbone)
    assert offers(model, Encodes)


def test_what_a_callback_logs_steers_nothing():
    class Scribbler(Callback):
        def on_round_start(self, round):
            round.log("byzantine/clients", list(round.cohort))
            round.log("time/evaluation", 0.0)

        def on_round_end(self, round):
            seen.append((round.accepted, round.rejected, round.faulty, round.evaluated))

    def model(*extra):
        callbacks = [SignFlip([0]), *extra, IPM([1]), EarlyStopping("val/loss", 5)]
        options = {"evaluate_every": 2, "validation_data": [points(4)] * 5}
        run = federation(sizes=[8] * 5, aggregator=Median(2), callbacks=callbacks, **options)
        return copied(run.fit(2).model)

    seen = []
    assert_same(model(Scribbler()), model())
    assert seen == [([0, 1, 2, 3, 4], [], {0, 1}, evaluated) for evaluated in (False, True)]
