import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from flight import SetupError
from flight.evaluation.finetune import finetune
from flight.evaluation.linear import linear_predict
from flight.experiment.evaluation.settings import PROTOCOLS, Request, parse


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("epochs=3", "protocol=knn"),
        ("protocol=liner", "Did you mean linear"),
        ("protocol=linear epoch=3", "Did you mean epochs"),
        ("protocol=linear k=3", "not a setting of protocol=linear"),
        ("protocol=linear epochs=2.5", "whole number"),
        ("protocol=linear lr=nan", "finite"),
        ("protocol=linear lr=1 lr=2", "set twice"),
        ("protocol=linear lr=1 lr=1", "set twice"),
        ("protocol=knn data=mnist data.name=digits", "data.name is set twice"),
        ("protocol=linear lr=0.1,0.2", "^lr(?!.* -m )"),
        ("protocol=linear lr=null", "above 0"),
        ("protocol=linear lr=true", "above 0"),
        ("protocol=linear epochs=true", "whole number"),
        ("protocol=linear epochs=1e2", "whole number"),
        ("protocol=linear min_steps=-1", "0 or more"),
        ("protocol=knn k=0", "1 or more"),
        ("protocol=knn layer=projecter", "Did you mean projector"),
        ("protocol=knn split=holdot", "Did you mean holdout"),
        ("protocol=knn accelerator=tpu", "Choices: auto, cpu"),
        ("protocol=knn overwrite=1", "true or false"),
        ("protocol=knn name=", "KEY=VALUE"),
        ("protocol=knn data.root=", "KEY=VALUE"),
        ("protocol=knn data.limit=", "KEY=VALUE"),
        ("protocol=knn overwrite", "KEY=VALUE"),
        ("protocol=knn name=1st", "start with a letter"),
        ("protocol=finetune fraction=10", "from 0 to 1"),
        ("protocol=finetune fraction=0", "above 0"),
        ("protocol=finetune frozen=no", "true or false"),
        ("protocol=knn name=a/b", "start with a letter"),
        ("protocol=knn data.test_fraction=0.5", "needs data=NAME"),
        ("protocol=knn data.size=64", "fixed by the backbone"),
    ],
)
def test_mistakes_are_refused(words, message):
    with pytest.raises(SetupError, match=message):
        parse(words.split())


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("lr=1e-3", 0.001),
        ("lr=1E-03", 0.001),
        ("lr=.5", 0.5),
        ("lr=00.5", 0.5),
        ("lr=1", 1),
        ("lr=1.", 1.0),
        ("epochs=+5", 5),
        ("epochs=010", 10),
        ("batch_size=1_024", 1024),
        ("frozen=True", True),
        ("frozen=TRUE", True),
        ("frozen=false", False),
        ("head=mlp", "mlp"),
        ("fraction=1", 1),
        ("fraction=0.10", 0.1),
        ("round=0", 0),
        ("round=000050", 50),
        ("name=lr-0.1_b", "lr-0.1_b"),
        ("name=true", "true"),
        ("name=null", "null"),
        ("name=inf", "inf"),
        ("data.background=#808080", "#808080"),
        ("data.background=rgb(1, 2, 3)", "rgb(1, 2, 3)"),
        ("data.encoding=1252", "1252"),
        ("data.encoding=null", None),
        ("data.label_column=007", "007"),
        ("data.label_column=none", "none"),
        ("data.label_column=NULL", "NULL"),
        ("data.label_column='Größe, cm'", "'Größe, cm'"),
        ("data.layout=split/class", "split/class"),
        ("data.cache=~/a,b", "~/a,b"),
        ("data.root=/a,b/[c] d=${e}", "/a,b/[c] d=${e}"),
        ("data.root=null", None),
        ("data.labelled_root=~/a,b", str(Path.home() / "a,b")),
        ("data.limit=null", None),
        ("data.limit=NULL", None),
        ("data.limit=0100", 100),
        ("data.pixel_min=-1e3", -1000.0),
        ("data.skip_unreadable=TRUE", True),
    ],
)
def test_a_spelling_gives_its_value_and_type(word, value):
    request = parse(["protocol=finetune", "data=manifest", word])
    given = vars(request) | request.options | {f"data.{key}": item for key, item in request.data.items()}
    found = given[word.partition("=")[0]]
    assert (found, type(found)) == (value, type(value))


def test_a_request_holds_only_what_was_given():
    assert parse(["protocol=linear"]) == Request("linear", {}, {})
    words = "k=5 data=cifar100 split=holdout protocol=knn overwrite=true accelerator=cpu threads=2"
    assert parse(words.split()) == Request(
        "knn", {"k": 5}, {"name": "cifar100"}, split="holdout", overwrite=True, accelerator="cpu", threads=2
    )


def test_a_path_stays_text():
    request = parse(["protocol=knn", "data=folder", "data.root=2024", "data.limit=50"])
    assert request.data == {"name": "folder", "root": str(Path.cwd() / "2024"), "limit": 50}


@pytest.mark.parametrize(("protocol", "function"), [("linear", linear_predict), ("finetune", finetune)])
def test_the_command_and_python_have_the_same_defaults(protocol, function):
    parameters = inspect.signature(function).parameters
    assert {key: parameters[key].default for key in PROTOCOLS[protocol]} == PROTOCOLS[protocol]


def test_a_mistake_is_refused_before_torch_is_imported():
    command = [sys.executable, "-X", "importtime", "-m", "flight", "evaluate", "runs", "protocol=liner"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 2
    assert "Did you mean linear" in done.stderr
    assert "torch" not in done.stderr
