"""The bounds on versions are those that are tested, and a change of version does not go unnoticed."""

import re
import sys
from operator import attrgetter
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from packaging.version import Version

from flight import SetupError
from flight.core.describe import describe
from flight.core.hardware import numerics
from flight.runfolder.checkpoint import Checkpoints
from flight.runfolder.identity import check_identity
from tests.tiny import Net, federation, rows_of

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest brings it

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def requirements(*extras):
    lines = PROJECT["dependencies"] + [
        line for name in extras for line in PROJECT["optional-dependencies"][name]
    ]
    return [each for each in map(Requirement, lines) if each.name != "flight" and each.marker is None]


def pins(name):
    text = (ROOT / "constraints" / f"{name}.txt").read_text()
    return {package: Version(number) for package, number in re.findall(r"^([\w-]+)==(\S+)", text, re.M)}


def test_each_lower_bound_is_the_version_that_is_tested_as_the_oldest():
    oldest = pins("oldest")
    for each in requirements("dashboard", "notebooks", "privacy", "test", "text", "timm"):
        lowest = [Version(bound.version) for bound in each.specifier if bound.operator == ">="]
        assert each.name in oldest
        assert lowest in ([], [oldest[each.name]]), each.name


def test_make_has_an_exact_version_of_all_that_it_installs():
    default = pins("default")
    for each in requirements(*PROJECT["optional-dependencies"].keys() - {"bench"}):
        assert default[each.name.lower()] in each.specifier, each.name


def test_no_torch_is_too_new():
    bounds = [each.specifier for each in requirements() if each.name in ("torch", "torchvision")]
    assert ["99" in bound for bound in bounds] == [True, True]


class Reporting(Net):
    def __init__(self, operation):
        super().__init__()
        self.operation = operation

    def training_step(self, batch, batch_idx):
        precision = attrgetter(self.operation)(torch.backends).fp32_precision
        self.log("precision", float(["none", "ieee", "tf32", "bf16"].index(precision)))
        return super().training_step(batch, batch_idx)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has no fp32_precision")
@pytest.mark.parametrize(
    ("operation", "precision", "number", "workers"),
    [("cuda.matmul", "tf32", 2, 2), ("cudnn.conv", "ieee", 1, 1), ("mkldnn.conv", "bf16", 3, 1)],
)
def test_fp32_precision_reaches_the_workers_and_is_recorded(operation, precision, number, workers, tmp_path):
    before, backend = numerics(), attrgetter(operation)(torch.backends)
    usual, backend.fp32_precision = backend.fp32_precision, precision
    try:
        federation(Reporting(operation), output=tmp_path, workers=workers).fit(1)
    finally:
        backend.fp32_precision = usual
    assert numerics() == before
    assert rows_of(tmp_path)[1]["train/precision"] == pytest.approx(number)
    with pytest.warns(UserWarning, match="not to the same bits.*fp32_precision"):
        federation(Reporting(operation), output=tmp_path).fit(2)


@pytest.fixture
def from_elsewhere(tmp_path):
    """A run whose first round was played under versions that these tests never run on."""
    federation(output=tmp_path).fit(1)
    checkpoint = (checkpoints := Checkpoints(tmp_path / "checkpoints")).newest()
    checkpoint.environment |= {"python": "3.9.0", "torch": "2.0.0"}
    checkpoint.summary["code"][0]["python"] = "3.9"
    checkpoint.summary["code"][0]["hashes"]["Net"] = "of-other-bytecode"
    checkpoints.save(checkpoint)
    return tmp_path


def test_a_run_from_another_python_goes_on_and_says_what_it_cannot_promise(from_elsewhere):
    with pytest.warns(UserWarning, match="Python|bits") as caught:
        federation(output=from_elsewhere).fit(2)
    code, bits = (str(each.message) for each in caught if each.category is UserWarning)
    assert "ran under Python 3.9, so an edit to your code since is not noticed" in code
    assert re.search(r"not to the same bits.*python: was '3\.9\.0'.*torch: was '2\.0\.0'", bits)


def test_a_refusal_names_the_versions_only_if_they_have_changed(from_elsewhere):
    with pytest.raises(SetupError, match=r"(?s)model\.lr.*another version \(python: was '3\.9\.0'"):
        federation(Net(lr=0.5), output=from_elsewhere).fit(2)
    federation(output=from_elsewhere).fit(1, overwrite=True)
    with pytest.raises(SetupError, match=r"model\.lr") as refusal:
        federation(Net(lr=0.5), output=from_elsewhere).fit(2)
    assert "another version" not in str(refusal.value)


@pytest.mark.parametrize(("name", "decoupled"), [("Adam", False), ("AdamW", True)])
def test_an_optimiser_and_a_scheduler_are_the_same_setting_under_either_torch(name, decoupled, tmp_path):
    def described(option, entry):
        scheduler = {"name": "StepLR", "gamma": 0.9, "last_epoch": 0, **entry}
        return {"model.optimizer": [[{"name": name, "lr": 0.1, **option}], [scheduler]]}

    oldest = described({}, {"verbose": False})
    for order in (1, -1):
        later = described({"decoupled_weight_decay": decoupled}, {"_is_initial": False})
        check_identity(*[oldest, later][::order], tmp_path)
        edited = described({"decoupled_weight_decay": not decoupled}, {"_is_initial": False})
        with pytest.raises(SetupError, match="decoupled_weight_decay"):
            check_identity(*[oldest, edited][::order], tmp_path)


# Version 0.2.0 gave these hashes under Python 3.11, and stored runs hold them.
LAMBDAS = {
    "lambda e: 0.95**e": "460ed2f173b61b59",
    "lambda e: min(1, (e + 1) / 10)": "f32789aa0ca1e4a2",
    "lambda e: 1.0 if e < 5 else 0.1": "f99cd14bebc4fd38",
    "lambda x: -x[:, :3].mean(dim=0)": "11f2a0f35c008792",
}


@pytest.mark.parametrize("text", LAMBDAS)
def test_a_plain_lambda_is_the_same_setting_under_every_python(text):
    assert describe(eval(text, {}))["lambda"] == LAMBDAS[text]
