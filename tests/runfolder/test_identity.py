"""What a stored run depends on is pinned, so that no rename or move can orphan it or drop its state."""

import dataclasses
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages

import pytest
import torch

import flight
from flight import Callback, ClientRule, SetupError, aggregators
from flight.aggregators import FedAvgM
from flight.core import visit
from flight.core.describe import stored_name
from flight.runfolder.checkpoint import Checkpoint
from tests.methods import train
from tests.tiny import Net, assert_same, federation, outcome, stored

STORED_NAMES = """ALIE ATC BYOL BYOLUpdate Backbone Bert Bulyan ClusteredBySimilarity ClusteredBySize EarlyStopping
Encoder FedAdam FedAvg FedAvgM FedDyn FedEMA FedProx FedU Gaussian IPM KeyQueue Krum LabelFlip Local Median MoCo
MultiKrum MultiTask Multinomial Pooled QuestionAnswerer SignFlip SimCLR SimSiam Supervised TextClassifier
TextGenerator TrimmedMean Uniform _GlobalMean""".split()
PURPOSES = """atc objective, atc primary, atc probe items, client holdout, digits test split, faulty clients, finetune,
gaussian fault, initial weights, labelled subset, linear probe, module generator, partition, receive, sample,
shuffle, stack, test holdout, train"""
OLD_FEDAVGM = Path(__file__).with_name("stopped") / "fedavgm"
pytestmark = pytest.mark.filterwarnings("ignore:The run goes on", "ignore:.*began from other initial weights")


def test_the_names_that_runs_store_are_still_given():
    pytest.importorskip("transformers")
    for module in walk_packages(flight.__path__, "flight."):
        if module.name != "flight.__main__":
            import_module(module.name)
    modules = [module for name, module in sys.modules.items() if name.startswith("flight.")]
    names = {
        stored_name(kind) for module in modules for kind in vars(module).values() if isinstance(kind, type)
    }
    assert set(STORED_NAMES) - names == set()


def test_the_seeds_keep_their_purposes():
    source = "".join(path.read_text() for path in Path(flight.__file__).parent.rglob("*.py"))
    used = re.findall(r'\b(?:rng|derive|reseed)\((?:[\w.]+, |settings\["seed"\], )*f?"([^"{]+)', source)
    assert set(re.split(r",\s", PURPOSES)) - set(used) == set()


def test_checkpoints_and_client_state_keep_their_keys():
    fields = (
        "round weights callbacks clients initial schedule_rounds stop_reason summary identity environment"
    )
    required = [
        field.name for field in dataclasses.fields(Checkpoint) if field.default is dataclasses.MISSING
    ]
    assert required == fields.split()
    assert (visit.PRIVATE, visit.OPTIMIZER, visit.EXTRA) == ("private", "optimizer", "extra")


def test_a_class_renamed_behind_an_alias_is_refused_unless_it_gives_its_stored_name(tmp_path, monkeypatch):
    train("fedavgm", tmp_path / "straight")
    train("fedavgm", tmp_path / "run", half=True)
    monkeypatch.setattr(aggregators, "FedAvgM", type("ServerMomentum", (FedAvgM,), {}))
    for folder in (tmp_path / "run", shutil.copytree(OLD_FEDAVGM, tmp_path / "old")):
        with pytest.raises(AssertionError, match="exit status is 2"):
            train("fedavgm", folder)
    aggregators.FedAvgM.stored_name = "FedAvgM"
    train("fedavgm", tmp_path / "run")
    assert_same(stored(tmp_path / "run"), stored(tmp_path / "straight"))


def test_a_run_from_python_follows_the_stored_names_of_its_classes(tmp_path):
    def parts(suffix, **attributes):
        def kind(name, base):
            return type(name + suffix, (base,), dict.fromkeys(attributes, name))

        return {
            "model": kind("M", Net)(),
            "aggregator": kind("A", FedAvgM)(),
            "rules": [kind("R", ClientRule)()],
        }

    federation(**parts(""), output=tmp_path).fit(2)
    with pytest.raises(SetupError, match="was 'A', now 'A2'"):
        federation(**parts("2"), output=tmp_path).fit(4)
    continued = federation(**parts("2", stored_name=True), output=tmp_path).fit(4)
    assert_same(outcome(continued), outcome(federation(**parts("")).fit(4)))


def test_a_subclass_does_not_inherit_a_stored_name():
    renamed = type("New", (Callback,), {"stored_name": "Old"})
    assert (stored_name(renamed), stored_name(type("Child", (renamed,), {}))) == ("Old", "Child")


def test_a_state_that_has_run_empty_is_not_refilled(tmp_path):
    class Queue(Callback):
        affects_results = True

        def setup(self, run):
            self.waiting = {"a": 1}

        def on_round_end(self, round):
            round.log("taken", self.waiting.pop("a", 0))

        def state_dict(self):
            return dict(self.waiting)

        def load_state_dict(self, state):
            self.waiting = dict(state)

    federation(callbacks=[Queue()], output=tmp_path).fit(1)
    assert federation(callbacks=[Queue()], output=tmp_path).fit(2).metrics["taken"].tolist()[1:] == [1, 0]


@pytest.mark.parametrize("form", ["plain", "groups", "with scheduler"])
def test_a_key_that_a_later_torch_adds_to_its_optimiser_refuses_no_run(form, tmp_path, monkeypatch):
    class Model(Net):
        extra = None

        def configure_optimizers(self):
            groups = [{"params": part.parameters()} for part in (self.body, self.head)]
            optimizer = torch.optim.SGD(groups if form == "groups" else self.parameters(), lr=0.1)
            for group in optimizer.param_groups:
                group.update(type(self).extra or {})
            if form == "with scheduler":
                return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]
            return optimizer

    def later(self, *args, **options):
        present(self, *args, **options)
        for settings in (self.defaults, *self.param_groups):
            settings["novelty"] = False

    federation(Model(), output=tmp_path).fit(1)
    present = torch.optim.SGD.__init__
    monkeypatch.setattr(torch.optim.SGD, "__init__", later)
    Model.extra = {"novelty": True}
    with pytest.raises(SetupError, match="novelty"):
        federation(Model(), output=tmp_path).fit(2)
    Model.extra = None
    assert len(federation(Model(), output=tmp_path).fit(2).metrics) == 3
