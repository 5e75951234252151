"""Warnings at start-up about what is allowed, and probably not meant."""

import warnings

import pytest
from torchvision.transforms import v2

from flight import Callback, ClientRule, Sampler
from flight.models import BYOL
from flight.server.spelling import warn_of_stray_hooks
from tests.tiny import Net, Spy, encoder_model, federation, pictures


def having(base, name, function):
    return type("Mine", (base,), {name: function, "__module__": __name__})()


@pytest.mark.parametrize(
    ("base", "name", "function", "advice"),
    [
        (ClientRule, "on_recieve", lambda self, m, v: None, "Did you mean on_receive"),
        (ClientRule, "adjust_gradient", lambda self, model, visit: None, "Did you mean adjust_gradients"),
        (ClientRule, "on_round_end", lambda self, round: None, "hook of Callback"),
        (ClientRule, "state_dict", lambda self: {}, "hook of Callback"),
        (ClientRule, "before_visit", lambda self, model, visit: None, "on_receive"),
        (Callback, "on_round_ends", lambda self, round: None, "Did you mean on_round_end"),
        (Callback, "on_round_begin", lambda self, round: None, "Did you mean on_round_"),
        (
            Callback,
            "transform_update",
            lambda self, updates, round: updates,
            "Did you mean transform_updates",
        ),
        (Callback, "on_send", lambda self, model, visit: None, "hook of ClientRule"),
        (Callback, "aggregate", lambda self, updates, round: None, "hook of Aggregator"),
        (Callback, "on_train_end", lambda self, trainer, pl_module: None, "hook of LightningModule"),
        (Net, "on_weights_recieved", lambda self, first: None, "Did you mean on_weights_received"),
        (Net, "on_receive", lambda self, visit: None, "hook of ClientRule"),
    ],
)
def test_a_method_that_looks_like_a_hook_is_named(base, name, function, advice):
    part = having(base, name, function)
    role = {"model": part} if base is Net else {"rules" if base is ClientRule else "callbacks": [part]}
    with pytest.warns(UserWarning, match=f"Mine.{name} is no hook.*{advice}"):
        federation(**role).check(1)


class Helpful(Sampler):
    def sample(self, round):
        self.on_round_starts(round)
        return {0: 1}

    def on_round_starts(self, round): ...
    def samples(self): ...
    def prepare(self, table): ...
    def rule(self, client): ...
    def on_gpu(self): ...
    def update(self, round): ...
    def report(self): ...

    @property
    def on_rows(self): ...


def test_helpers_get_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warn_of_stray_hooks([Helpful(), Spy(), Net(), encoder_model()])


def test_drop_last_warns_from_over_a_fifth():
    with pytest.warns(UserWarning, match="1 of the 3 clients.*client 1 loses 6 of its 14"):
        federation(sizes=[10, 14, 5], local={"batch_size": 8}).check(1)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*drop_last")
        federation(sizes=[10, 16, 5], local={"batch_size": 8}).check(1)
        federation(sizes=[14], local={"batch_size": 8, "drop_last": False}).check(1)


class OwnStep(BYOL):
    def training_step(self, batch, batch_idx):
        return self.loss(self.augment(batch[0]), self.augment(batch[0]))


def test_a_module_that_gives_torchvision_a_whole_batch_is_told():
    model = encoder_model(OwnStep)
    model.augment = v2.RandomCrop(6)
    with pytest.warns(UserWarning, match="OwnStep calls its `augment` itself"):
        federation(model, make=pictures).check(1)
