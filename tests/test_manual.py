"""The manual's contents are complete, its generated pages are current, and its site holds every docstring."""

import re
import shutil
import subprocess
import sys
from html import unescape

import pytest
import yaml

from flight.config.catalogue import GROUPS, LISTS, PRESETS, Catalogue
from flight.runfolder.settings import flatten
from tools.public import MADE_BY_FLIGHT, MODULES, explained, exports, own_members
from tools.reference import FOLDER, ROOT, pages
from tools.settings_page import settings_page

DOCS = ROOT / "docs"
PAGES = {path.relative_to(DOCS).as_posix() for path in DOCS.rglob("*.md")}


def text(path):
    return path.read_text(encoding="utf-8")


def test_the_committed_reference_is_current():
    now, committed = pages(), {path.name: text(path) for path in FOLDER.glob("*.md")}
    stale = sorted(name for name in {*now, *committed} if now.get(name) != committed.get(name))
    assert stale == [], "Run `make reference`."


def test_the_navigation_has_every_page_once():
    navigation = text(ROOT / "mkdocs.yml").partition("\nnav:")[2]
    assert sorted(re.findall(r"\S+\.md$", navigation, re.M)) == sorted(PAGES)


def test_the_contents_lead_to_every_page():
    linked = {"index.md"}
    for folder in ("", "reference/"):
        linked |= {
            folder + link for link in re.findall(r"\]\((\w\S*\.md)\)", text(DOCS / folder / "index.md"))
        }
    assert linked == PAGES


def defaults_in(section):
    """The rows of a section's tables, with each default read as YAML. A row without a meaning is left out."""
    rows = re.findall(r"^\| `([\w.]+)` \| `(.*?)` \| \S.* \|$", section, re.M)
    return {key: yaml.safe_load(value) for key, value in rows}


def test_the_settings_page_has_every_key_with_the_default_that_hydra_gives_it():
    page, catalogue = text(FOLDER / "settings.md"), Catalogue()
    general = defaults_in(page.partition("\n## General settings")[2].partition("\n## ")[0])
    sections = dict(re.findall(r"^### `(\w+=\S+)`\n(.*?)(?=^##)", page, re.M | re.S))
    for group in GROUPS:
        for choice in catalogue.files[group]:
            composed = flatten(catalogue.compose({group: choice})[0])
            listed = {**general, **defaults_in(sections[f"{group}={choice}"])}
            assert within(group, listed) == within(group, composed), (group, choice)
    for group in LISTS:
        for choice in catalogue.files[group]:
            composed = flatten({group: {choice: catalogue.part(group, choice)}})
            assert defaults_in(sections[f"{group}=[{choice}]"]) == within(group, composed), (group, choice)
    plain = flatten(catalogue.compose({"model": "supervised"})[0])
    assert general == {
        key: value
        for key, value in plain.items()
        if key.partition(".")[0] not in (*GROUPS, *PRESETS) or key in general
    }
    assert {f"{group}={choice}" for group in PRESETS for choice in catalogue.files[group]} <= sections.keys()


def within(group, settings):
    return {
        key: value
        for key, value in settings.items()
        if key.startswith(f"{group}.") and not key.endswith((".name", "._target_"))
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# Mine.\nname: mine\nrate: 1\n", "conf/sampler/mine.yaml does not say what rate means"),
        ("name: mine\nrate: 1  # how fast\n", "conf/sampler/mine.yaml has no description"),
    ],
)
def test_a_config_file_that_explains_too_little_is_refused(content, message, tmp_path):
    conf = shutil.copytree(ROOT / "conf", tmp_path / "conf")
    (conf / "sampler" / "mine.yaml").write_text(content)
    with pytest.raises(ValueError, match=message):
        settings_page(conf)


@pytest.mark.slow
def test_the_site_explains_every_argument_and_loads_nothing_from_elsewhere(tmp_path):
    pytest.importorskip("mkdocstrings", reason="pip install '.[docs]'")
    subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path], cwd=ROOT, check=True
    )
    for module in MODULES:
        html = text(tmp_path / "reference" / f"{module.removeprefix('flight.')}.html")
        parts = re.split(r'<h[23] id="(flight\.[\w.]+)"', html)
        shown = {name: unescape(part) for name, part in zip(parts[1::2], parts[2::2], strict=True)}
        for name, value in exports(module).items():
            own = {f"{name}.{key}": each for key, each in own_members(value).items()}
            for key, each in {name: value, **own}.items():
                arguments = () if key in MADE_BY_FLIGHT else explained(each.__doc__)
                listed = re.findall(r"<b><code>\**(\w+)</code></b>", shown.pop(f"{module}.{key}"))
                assert set(arguments) <= set(listed), key
        assert list(shown) == []  # nothing private, and no base class's hooks over again
    fetched = re.compile(r'<(?:script|link|img)\b[^>]*(?:src|href)="(?:https?:)?//')
    assert [path.name for path in tmp_path.rglob("*.html") if fetched.search(text(path))] == []
