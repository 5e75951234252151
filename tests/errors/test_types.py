"""Every public argument and every setting refuses a value of another type."""

import inspect
import pickle
import re
from copy import deepcopy
from functools import cache, reduce
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Optional

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import flight
from flight import LocalTraining, SetupError
from flight.aggregators import FedAvgM
from flight.analysis import Runs, Table
from flight.config.catalogue import GROUPS, LISTS, Catalogue
from flight.config.compose import load_settings
from flight.config.schema import checked, typed_section
from flight.errors.types import check_settings, check_type
from flight.experiment import parts
from flight.faults import SignFlip
from flight.functional import byol_loss, nt_xent_loss
from flight.models import Backbone
from flight.rules import FedEMA
from flight.runfolder.settings import flatten
from flight.tracking import WandbTracker
from tests.tiny import federation
from tools.public import MADE_BY_FLIGHT, PACKAGES

MADE_IN_EACH_VISIT = ["Update"]


def public():
    for module in map(
        import_module, ["flight", *(f"flight.{name}" for name in PACKAGES if name != "errors")]
    ):
        for name in module.__all__:
            if name not in MADE_BY_FLIGHT + MADE_IN_EACH_VISIT and not name.endswith("Error"):
                yield getattr(module, name)
    for kind in (Runs, Table):
        yield from (method for name, method in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_")


@pytest.mark.parametrize("target", public(), ids=lambda target: target.__qualname__)
def test_every_public_argument_refuses_what_its_annotation_rules_out(target):
    function = target.__init__ if isinstance(target, type) else target
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "self" or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        assert parameter.annotation is not parameter.empty
        words = set(re.findall(r"\w+", re.sub(r"\[.*\]", "", str(parameter.annotation))))
        wrong = [] if "Any" in words else [1j, *([] if "str" in words else ["no"])]
        for value in wrong + ([True] if wrong and "bool" not in words else []):
            with pytest.raises(SetupError, match=rf"\b{name}={value!r}: give "):
                target(**{name: value})


def settings():
    """(the choice that has it, key, default) for each key of each group once."""
    catalogue, seen = Catalogue(), set()
    for key, value in flatten(catalogue.compose({})[0]).items():
        if key.partition(".")[0] not in GROUPS:
            yield {}, key, value
    for group in GROUPS + LISTS:
        for choice in catalogue.files[group]:
            path = group if group in GROUPS else f"{group}.{choice}"
            keys = catalogue.fixed_by(group, choice) if group in GROUPS else catalogue.part(group, choice)
            for key, value in keys.items():
                if key not in ("name", "_target_") and (group, key) not in seen:
                    seen.add((group, key))
                    yield {group: choice}, f"{path}.{key}", value


@cache
def load(*choices):
    return load_settings(dict(choices))


def check(loaded, key, value):
    """What `load_settings` does after it has merged the files, which is slow."""
    path, _, last = key.rpartition(".")
    changed = deepcopy(loaded)
    section = reduce(dict.get, path.split("."), changed) if path else changed
    defaults, section[last] = dict(section), value
    if key.partition(".")[0] in GROUPS + LISTS:
        typed_section(path, section, defaults)
    checked(changed)


def test_every_setting_refuses_values_of_other_types_and_absurd_sizes():
    for choice, key, default in settings():
        accepted, loaded = [], load(*choice.items())
        for value in ("no", True, 0.5, [[]], 10**400, 1e300):
            try:
                check(loaded, key, value)
                accepted.append(value)
            except SetupError as error:
                assert key in str(error)  # noqa: PT017
        assert accepted in ([], ["no"], [True], [0.5]), key
        assert accepted != ["no"] or default is None or isinstance(default, str), key
        if isinstance(default, bool):
            with pytest.raises(SetupError):
                check(loaded, key, None)


def test_all_that_means_what_the_annotation_says_is_accepted():
    LocalTraining(epochs=np.int64(2), drop_last=np.True_, keep_optimizer=1, clip_norm=np.float32(1), decay=1)
    FedAvgM(lr=1), FedEMA(tau=None), SignFlip(range(2)), SignFlip((0, np.int32(1))), WandbTracker(tags={"a"})
    Backbone(widths=OmegaConf.create([3, 4]))
    options = {
        "config": OmegaConf.create({"a": 1}),
        "clients_per_round": np.float32(0.5),
        "seed": np.uint8(1),
    }
    federation(precision=32, rules=(), **options).fit(np.int64(0))
    z = torch.randn(4, 3)
    assert nt_xent_loss(z, z, torch.tensor(0.5)) == nt_xent_loss(z, z, 0.5)


def test_a_checked_function_still_pickles_and_compiles():
    assert pickle.loads(pickle.dumps(byol_loss)) is byol_loss
    z = torch.randn(4, 3)
    compiled = torch.compile(lambda z: byol_loss(z, z, z, -z), backend="eager", fullgraph=True)
    assert compiled(z) == byol_loss(z, z, z, -z)


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (Optional[bool], [None, False], ["no", 2, []]),  # noqa: UP045
        (tuple[float, float], [[1, 2.0]], [[1], [1, "2"], "ab"]),
        (dict[str, int], [{"a": 1}], [{"a": "1"}, [1]]),
        (list[list[int]], [[[1]], []], [[1], [[1.5]]]),
        (Literal["a", "b"] | int, ["a", 3], ["c", 0.5]),
        (Path, ["text"], [3]),
        (torch.device, ["cpu"], []),
    ],
)
def test_annotations_are_read_as_a_config_file_can_meet_them(annotation, good, bad):
    for value in good:
        check_type("key", value, annotation)
    for value in bad:
        with pytest.raises(SetupError, match="key="):
            check_type("key", value, annotation)


class Own(flight.ClientRule):
    def __init__(self, cap: "float | None" = None, strict=False, other: "Unknown" = None, extra: Any = 0):  # noqa: F821
        pass


def test_a_users_class_is_checked_by_its_annotations(tmp_path):
    check_settings("rules.own", Own, {"cap": 1, "strict": True, "other": "x", "extra": "y"})
    (tmp_path / "rules").mkdir()
    (tmp_path / "rules/own.yaml").write_text(f"_target_: {__name__}.Own\ncap: null\nstrict: null\n")
    for word in ("rules.own.cap=none", "rules.own.strict=no"):
        given = flight.build(["rules=[own]", "rules.own.strict=true", word], config_dirs=[tmp_path]).settings
        with pytest.raises(SetupError, match=word):
            parts.instantiate_all(given, "rules")
        with pytest.raises(SetupError, match=word):
            parts.check_own(given)
