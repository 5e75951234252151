"""docs/concepts.md shows the hooks as they are, and in the order in which they are called."""

import inspect
import re
from pathlib import Path

import pytest

from flight import Aggregator, Callback, ClientRule, Sampler
from flight.aggregators import FedAvg
from flight.samplers import Uniform
from tests.tiny import Net, federation

PAGE = (Path(__file__).parents[1] / "docs" / "concepts.md").read_text()
(DIAGRAM,) = re.findall(r"^```text\n(.*?)^```", PAGE, re.M | re.S)
DRAWN = re.findall(r"\b(?:rule|callback|sampler|aggregator|module)\.\w+", DIAGRAM)
CALLS = []


def hooks_of(kind):
    return {name: each for name, each in vars(kind).items() if inspect.isfunction(each) and name[0] != "_"}


def recording(role, base, *hooks):
    """A subclass that notes each call of these hooks."""

    def noting(hook):
        def method(self, *args):
            CALLS.append(f"{role}.{hook}")
            return getattr(base, hook)(self, *args)

        return method

    return type(role, (base,), {hook: noting(hook) for hook in hooks})


def noted(name, updates):
    for update in updates:
        CALLS.append(name)
        yield update


UNDRAWN = {"state_bytes", "extra_steps", "adapt", "rules", "state_dict", "load_state_dict"}
UNDRAWN |= {"supervise", "supervise_transform"}


class Rule(recording("rule", ClientRule, *hooks_of(ClientRule).keys() - UNDRAWN)):
    def on_query(self, model, visit):
        CALLS.append("rule.on_query")


class Watcher(recording("callback", Callback, *hooks_of(Callback).keys() - UNDRAWN)):
    rule = Rule()

    def rules(self):
        return [self.rule]

    def transform_updates(self, updates, round):
        return noted("callback.transform_updates", updates)

    def on_evaluate(self, round):
        super().on_evaluate(round)
        list(round.query(self.rule, [0]))


class Mean(recording("aggregator", FedAvg, "weights_for")):
    def aggregate(self, updates, round):
        return super().aggregate(noted("aggregator.aggregate", updates), round)


class Module(Net):
    def training_step(self, batch, batch_idx):
        CALLS.append("module.training_step")
        return super().training_step(batch, batch_idx)


def between(first, last):
    return DRAWN[DRAWN.index(first) : DRAWN.index(last) + 1]


@pytest.mark.parametrize("loop", ["lightning", "lean"])
def test_the_diagram_has_the_order_of_a_run_with_two_clients_of_two_batches(loop):
    CALLS.clear()
    parts = {"sampler": recording("sampler", Uniform, "sample")(), "aggregator": Mean()}
    federation(Module(), sizes=(8, 8), local={"loop": loop}, callbacks=[Watcher()], **parts).fit(1)
    visit = [
        *between("aggregator.weights_for", "rule.run_training"),
        *2 * between("rule.on_batch", "rule.adjust_gradients"),
        *between("rule.on_send", "aggregator.aggregate"),
    ]
    round = [
        *between("sampler.sample", "callback.on_round_start"),
        *2 * visit,
        *between("callback.transform_mean", "rule.after_aggregate"),
        *between("rule.after_aggregate", "callback.on_row"),
    ]
    start = between("rule.prepare", "callback.on_fit_start")
    round_0 = [*between("callback.on_evaluate", "rule.on_query"), "callback.on_row"]
    expected = [*start, *round_0, *round]
    assert list(dict.fromkeys([*start, *round, CALLS[-1]])) == DRAWN
    assert CALLS[: len(expected)] == expected


@pytest.mark.parametrize("kind", [ClientRule, Callback, Sampler, Aggregator])
def test_the_tables_have_every_hook_with_its_arguments(kind):
    section = re.search(rf"^### .* `{kind.__name__}`\n(.*?)^#", PAGE, re.M | re.S)[1]
    assert dict(re.findall(r"^\| `(\w+)\((.*?)\)", section, re.M)) == {
        name: ", ".join(list(inspect.signature(hook).parameters)[1:]) for name, hook in hooks_of(kind).items()
    }
