import math

import pytest
import torch

from flight import Callback, RunError, SetupError
from flight.aggregators import LDAWA
from flight.config.compose import load_settings
from flight.functional import ldawa
from tests.references import cases
from tests.scripted import Lose, Watch, close, sending, vector
from tests.tiny import Net, Spy, assert_same, copied, federation


@cases("objectives", "ldawa")
def test_the_function_matches_the_reference(case):
    inputs = case["inputs"]
    sent, *trained = ([vector(t) for t in own] for own in (inputs["sent"], *inputs["trained"]))
    for new, expected in zip(
        ldawa(sent, trained, inputs.get("weights"), **case["options"]), case["output"], strict=True
    ):
        close(new, expected)


def test_zero_tensors_numbers_and_counters_are_not_scaled_and_a_negative_cosine_is_kept():
    sent = [vector([0, 0]), vector(2), torch.tensor([1]), vector([1, 0])]
    trained = [[vector([2, 4]), vector(-1), torch.tensor([count]), vector([-3, 4])] for count in (5, 3)]
    new = ldawa(sent, trained)
    assert_same(new[:3], [vector([2, 4]), vector(-1), torch.tensor([5])])
    close(new[3], [1.8, -2.4])


@pytest.mark.parametrize(
    "arguments", [([],), ([[torch.ones(3)]],), ([[torch.ones(2)]], [0]), ([[torch.ones(2)]], [1, 1])]
)
def test_lists_that_do_not_fit_are_refused(arguments):
    with pytest.raises(SetupError, match="ldawa needs"):
        ldawa([torch.ones(2)], *arguments)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weighting": "size"},
        {"weighting": "loss"},
        {"layerwise": False},
        {"layerwise": False, "scale_buffers": False},
    ],
)
def test_a_run_warms_up_as_fedavg_and_then_follows_the_function(options):
    model, spy, watch = Net(lr=0.5, norm=True), Spy(), Watch()
    model.body[0].bias.requires_grad_(False)
    result = federation(model, aggregator=LDAWA(warmup=1, **options), rules=[spy], callbacks=[watch]).fit(2)
    assert_same(dict(watch.weights[0]), copied(federation(model).fit(1).model))
    sent, new = watch.weights
    losses = [math.exp(-update.metrics["train/loss"]) for update in watch.updates[1].values()]
    shares = {"size": [12, 20, 8], "loss": losses}.get(options.get("weighting"))
    names = [name for name in sent if name != "body.0.bias"]
    if options.get("scale_buffers") is False:
        names, name = list(sent.parameters), "body.1.running_mean"
        torch.testing.assert_close(new[name], sum(spy.after[2, client][name] for client in range(3)) / 3)
    trained = [[spy.after[2, client][name] for name in names] for client in range(3)]
    expected = ldawa([sent[name] for name in names], trained, shares, options.get("layerwise", True))
    torch.testing.assert_close([new[name] for name in names], expected, atol=1e-6, rtol=0)
    assert torch.equal(new["body.0.bias"], model.body[0].bias)
    extra = result.metrics["bytes/up"] - result.metrics["bytes/down"]
    assert [extra[1], extra[2]] == [0, 3 * 4 * (shares is losses)]


class Losses(Callback):
    def __init__(self, losses):
        self.losses = losses

    def on_update(self, update, round):
        update.metrics["train/loss"] = self.losses[update.client]


def test_large_losses_do_not_underflow_and_a_missing_one_is_named():
    def run(*losses):
        options = {"aggregator": LDAWA("loss", warmup=0), "callbacks": [Losses(losses)]}
        return sending([[9.0], [1.0], [5.0]], **options).model.w.detach()

    close(run(9000, 5000 + math.log(3), 5000), [4.0])
    with pytest.raises(RunError, match="client 1 has no finite"):
        run(1, math.nan, 1)


def test_a_round_without_updates_changes_nothing():
    with pytest.warns(UserWarning, match="changed no weight"):
        result = sending([[1.0]], aggregator=LDAWA(warmup=0), callbacks=[Lose([0])])
    close(result.model.w.detach(), [0.0])


def test_the_method_brings_its_recipe_which_an_experiment_and_the_command_line_override():
    alone = load_settings({"method": "ldawa", "local.lr": 0.5})
    assert (alone["model"]["name"], alone["aggregator"]["name"]) == ("simclr", "ldawa")
    assert [alone["local"][key] for key in ("batch_size", "weight_decay", "lr")] == [256, 1e-4, 0.5]
    small = [
        load_settings({"experiment": "cifar10_small", "method": name}) for name in ("ldawa", "fedsimclr")
    ]
    assert small[0]["local"] == small[1]["local"]
