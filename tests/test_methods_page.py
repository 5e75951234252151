"""docs/methods.md lists every method that conf/ offers, and its links lead to their headings."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "methods.md").read_text()
SETTINGS = " ".join(line.split("|")[3] for line in PAGE.splitlines() if line.startswith("|"))
# `callbacks` repeats the choices of `byzantine`.
NO_METHODS = {"augment", "backbone", "callbacks", "data", "experiment", "partition", "recipe"}
GROUPS = sorted({file.parent.name for file in ROOT.glob("conf/*/*.yaml")} - NO_METHODS)


def choices(group):
    return {file.stem for file in ROOT.glob(f"conf/{group}/*.yaml")} - {"none"}


@pytest.mark.parametrize("group", GROUPS)
def test_the_table_has_every_choice_of_a_group(group):
    assert choices(group) <= set(re.findall(rf"`{group}=\[?(\w+)\]?`", SETTINGS))


def test_the_callbacks_are_the_faults():
    assert choices("callbacks") == choices("byzantine")


def test_each_link_leads_to_a_heading():
    links = set(re.findall(r"\]\(([\w-]+\.md)#([\w-]+)\)", PAGE))
    assert len(links) > 20
    for page, anchor in links:
        headings = re.findall(r"^#+ (.*)", (ROOT / "docs" / page).read_text(), re.M)
        assert anchor in {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}, page
