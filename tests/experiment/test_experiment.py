import pydoc
import sys
from pathlib import Path

import pytest
import torch
import yaml

import flight
from flight import SetupError
from flight.analysis import read_runs
from flight.cli import main
from tests.tiny import assert_same, copied, rows_of, stored, untimed

TINY = """data.size=8 data.limit=80 data.test_limit=40 backbone.widths=[4] clients=2 local.steps=2 rounds=2
local.batch_size=8 local.loop=lean accelerator=cpu wandb.mode=disabled progress=false""".split()
OWN = """
from flight import Callback, ClientRule
from flight.aggregators import ATC
from flight.config.multitask import Pooled
from flight.models import MoCo, MultiTask, Supervised

class Add(ClientRule):
    def __init__(self, amount): self.amount = amount
    def on_send(self, model, visit): model.head.bias.fill_(visit.scratch.setdefault("x", 1) + self.amount)

class Times(ClientRule):
    def __init__(self, factor): self.factor = factor
    def on_send(self, model, visit): model.head.bias.mul_(self.factor)

class Note(Callback):
    def __init__(self, weight, key="note"): self.weight, self.key = weight, key
    def on_round_end(self, round): round.log(self.key, self.weight)

class Marked(ATC):
    def on_round_end(self, round): round.log("marked", 1)

class Classifier(Supervised): ...
class Contrast(MoCo): ...
class Tasks(MultiTask): ...
class Joined(Pooled): ...
"""
FILES = {
    "rules/add": "_target_: own_parts.Add\namount: 1.0",
    "rules/times": "_target_: own_parts.Times\nfactor: 3.0",
    "callbacks/note": "name: note\n_target_: own_parts.Note\nweight: 1\nkey: note",
    "callbacks/second": "defaults: [note, _self_]\nkey: second\nweight: ${rounds}",
    "experiment/listed": "# @package _global_\nrules: [times, add]\ncallbacks: {note: {weight: 5}, second: }",
    "model/copied": "name: copied\n_target_: flight.models.Supervised",
    "model/derived": "_target_: own_parts.Classifier",
    "model/contrast": "defaults: [moco, _self_]\nname: contrast\n_target_: own_parts.Contrast",
    "model/renamed": "defaults: [multitask, _self_]\nname: renamed",
    "model/tasks": "_target_: own_parts.Tasks",
    "model/words": "defaults: [text, _self_]\nname: words",
    "model/misnamed": "defaults: [simclr, _self_]\nname: multitask",
    "data/few": "defaults: [digits, _self_]\nlimit: 50",
    "aggregator/marked": "defaults: [atc, _self_]\n_target_: own_parts.Marked",
    "aggregator/joined": "_target_: own_parts.Joined",
    "byzantine/watcher": "name: none\n_target_: own_parts.Note\nweight: 7",
}


@pytest.fixture(autouse=True)
def own_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own_parts.py").write_text(OWN)
    for name, text in FILES.items():
        (path := Path("conf", f"{name}.yaml")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")


def build(line):
    return flight.build([*TINY, *line.split()], config_dirs=["conf"])


def test_fit_does_what_the_command_does_in_the_same_folder(capsys):
    words = [*TINY, "update=fedema", "evaluate=[knn]"]
    experiment = flight.build(words)
    assert not Path("runs").exists()
    result, said = experiment.fit(), capsys.readouterr().out
    assert result.folder == experiment.folder
    assert yaml.safe_load((experiment.folder / "config.yaml").read_text()) == experiment.settings
    assert main(["train", *words]) == 0
    assert capsys.readouterr().out.startswith("Already finished")
    experiment.folder.rename("built")
    assert main(["train", *words]) == 0
    assert capsys.readouterr().out == said
    assert_same(stored(Path("built")), stored(experiment.folder))


def test_the_command_continues_what_an_experiments_federation_began():
    words = [*TINY, "model=supervised", "aggregator=fedavgm", "save.every=null"]
    experiment = flight.build(words)
    experiment.federation.fit(1)
    first = rows_of(experiment.folder)
    assert main(["train", *words]) == 0
    assert rows_of(experiment.folder)[:2] == first
    assert_same(stored(experiment.folder), stored(flight.build([*words, "output=straight"]).fit().folder))


def test_help_lists_the_public_names():
    text = pydoc.render_doc(flight, renderer=pydoc.plaintext)
    assert all(name in text for name in ("class Federation", "class Experiment", "\n    build("))


@pytest.mark.parametrize(
    ("line", "bias"),
    [("rules=[add,times]", 6), ("rules=[times,add]", 2), ("rules=[add,times] rules.add.amount=4", 15)],
)
def test_rules_apply_in_the_order_listed_with_their_options(line, bias):
    torch.testing.assert_close(
        build(f"model=supervised {line}").fit().model.head.bias, torch.full((10,), 1.0 * bias)
    )


def test_each_list_and_order_has_its_own_folder_and_an_empty_one_is_absent():
    lines = ["", "rules=[add]", "rules=[add,times]", "rules=[times,add]", "rules=[add] rules.add.amount=2"]
    assert len({build(line).folder for line in lines}) == len(lines)
    assert build("rules=[] callbacks=null").settings == build("").settings
    assert build("rules=add rules.add.amount=1").folder == build("rules=[add]").folder


def test_a_preset_lists_parts_and_the_command_line_changes_them():
    experiment = build("model=supervised experiment=listed")
    assert experiment.settings["rules"]["name"] == "times+add"
    assert experiment.fit().metrics[["note", "second"]].iloc[-1].tolist() == [5, 2]
    changed = build("experiment=listed rules=[] callbacks=[note]").settings
    assert "rules" not in changed
    assert changed["callbacks"] == {
        "name": "note",
        "note": {"_target_": "own_parts.Note", "weight": 5, "key": "note"},
    }


@pytest.mark.parametrize(
    ("listed", "chosen"),
    [
        ("rules=[fedema] rules.fedema.tau=0.5", "update=fedema update.tau=0.5"),
        ("rules=[fedprox] rules.fedprox.mu=2", "aggregator=fedprox aggregator.mu=2"),
        ("callbacks=[sign_flip] callbacks.sign_flip.scale=2", "byzantine=sign_flip byzantine.scale=2"),
    ],
)
def test_built_in_parts_give_the_bits_of_their_groups(listed, chosen):
    a, b, plain = (build(line).fit() for line in (listed, chosen, ""))
    assert_same(copied(a.model), copied(b.model))
    assert untimed(rows_of(a.folder)) == untimed(rows_of(b.folder)) != untimed(rows_of(plain.folder))


def test_lists_and_their_options_are_swept_and_compared():
    sweep = "-m --config-dir conf model=supervised rules=[],[add] callbacks=[note] callbacks.note.weight=1,2"
    assert main(["train", *TINY, *sweep.split(), "output=sweep"]) == 0
    table = read_runs("sweep").table("note")
    assert sorted(table.frame()["mean"]) == [1, 1, 2, 2]
    assert "callbacks.note.weight" in table.markdown()
    assert not any("Python" in note for note in table.notes)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rules=[ad]", "Did you mean add"),
        ("rules=[add,add]", "twice"),
        ("rules=[add] rules.add.amont=1", "Did you mean rules.add.amount"),
        ("rules=[add] rules.add.amount=much", "should be a number"),
        ("rules=[add] rules.add=3", "rules.add is unknown"),
        ("rules.add.amount=1", r"as in rules=\[add\]"),
        ("rules=[fedema] method=fedbyol", "an update of its own"),
        ("rules=[fedema] update=fedu", "another of its kind"),
        ("rules=[fedprox] aggregator=fedprox", "another of its kind"),
    ],
)
def test_lists_that_cannot_work_are_refused(line, message):
    with pytest.raises(SetupError, match=message):
        build(line).fit()


def test_a_single_text_is_no_list_of_words():
    with pytest.raises(SetupError, match="a list of words"):
        flight.build("experiment=quickstart")
    with pytest.raises(SetupError, match="a list of folders"):
        flight.build([], config_dirs="conf")


@pytest.mark.parametrize(
    ("line", "augment"),
    [
        ("model=copied", "none"),
        ("model=derived data=cifar10", "none"),
        ("model=words data=text", "none"),
        ("model=contrast data=cifar10", "moco"),
        ("model=moco model.projector=mlp data=cifar10", "moco"),
        ("model=moco_v2 data=cifar10", "standard"),
        ("data=few", "gentle"),
    ],
)
def test_the_augmentation_follows_what_is_built(line, augment):
    assert flight.build(line.split(), config_dirs=["conf"]).settings["augment"]["name"] == augment


@pytest.mark.parametrize("model", ["renamed", "tasks"])
def test_a_multitask_model_of_any_name_has_a_head_for_each_client(model):
    line = f"model={model} partition=classes partition.per_client=5"
    assert build(line).clients.model(1).classes == 5
    assert len(build(f"{line} aggregator=joined").clients.train) == 1


def test_a_name_alone_decides_nothing():
    assert type(build("model=misnamed").clients.model).__name__ == "SimCLR"
    assert build("byzantine=watcher").fit().metrics["note"][1] == 7
    line = "model=multitask aggregator=marked aggregator.contrast_weight=0 aggregator.top_k={digits:1}"
    assert build(line).fit().metrics["marked"][1] == 1
