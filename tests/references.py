"""Inputs and outputs of the original implementations; each file credits its source."""

import json
from pathlib import Path

import pytest


def cases(name, *kinds, but=()):
    """Parametrise a test's `case` over a reference file, or over the given kinds in it, without the names in `but`."""
    every = json.loads((Path(__file__).parent / "reference" / f"{name}.json").read_text())["cases"]
    chosen = [case for case in every if (not kinds or case["kind"] in kinds) and case["name"] not in but]
    assert chosen
    return pytest.mark.parametrize("case", chosen, ids=[case["name"] for case in chosen])
