import inspect
import subprocess
import sys
from pathlib import Path

import pytest

from flight import SetupError
from flight.evaluation.finetune import finetune
from flight.evaluation.linear import linear_predict
from flight.experiment.evaluation.settings import PROTOCOLS, parse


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
