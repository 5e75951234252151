import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flight.data.sources.layouts import detect_layout, parse_layout, spelt
from flight.errors import SetupError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)
# No split or site name can be spelt with these letters.
names = st.text("abcXYé [$]0", min_size=1, max_size=4)
several = st.lists(names, min_size=2, max_size=4, unique=True)
splits = st.tuples(
    st.sampled_from(["train", "Train", "TRAINING", "train_set"]),
    st.sampled_from(["test", "Test", "val", "VALID", "validation"]),
)


def detect(text):
    return spelt(detect_layout([tuple(filter(None, path.split("/"))) for path in text.split()]))


@pytest.mark.parametrize(
    ("folders", "layout"),
    [
        ("/", "flat"),
        ("images", "flat"),
        ("cat dog", "class"),
        ("cat cat/more dog", "class"),
        ("cat dog/old/raw", "class"),
        ("cat/images dog/images", "class"),
        ("export/train/cat export/train/dog export/test/cat", "any/split/class"),
        ("train/car train/train test/car test/train", "split/class"),
        ("train/cat train/dog test", "split/class"),
        ("train test", "split"),
        ("train/images test/images", "split"),
        ("train test/cat test/dog", "split/class"),
        ("oslo/cat oslo/dog rome/cat", "site/class"),
        ("client_0/cat client_1/dog", "site/class"),
        ("oslo/train/cat oslo/train/dog rome/train/cat rome/test/dog", "site/split/class"),
        ("train/oslo/cat train/oslo/dog train/rome/cat test/cat", "split/site/class"),
    ],
)
def test_layouts_are_detected(folders, layout):
    assert detect(folders) == layout


@pytest.mark.parametrize(
    ("folders", "offer"),
    [
        ("/ cat dog", "flat"),
        ("bus car train", "class"),
        ("train/cat test/cat extra/cat", "split/class"),
        ("site_a site_b", "site"),
        ("oslo/cat rome/dog", "site/class"),
        ("oslo/cat oslo/dog rome", "site/class"),
        ("cat/2019 cat/2020 dog/2019", "class"),
        ("cat/site1 cat/site2 dog/site1", "class"),
        ("cat/train cat/test dog/train dog/test", "class/split"),
        ("oslo/images/cat oslo/images/dog rome/images/cat", "site/any/class"),
        ("oslo/cat/train oslo/dog/test rome/cat/train", "site/class/split"),
        ("oslo/bus oslo/train rome/bus", "site/class"),
    ],
)
def test_an_ambiguous_layout_is_refused_with_the_setting(folders, offer):
    with pytest.raises(SetupError, match=f"ambiguous.*data.layout={offer} "):
        detect(folders)


@seeded
@given(
    st.sampled_from(["class", "split/class", "site/class", "split/site/class", "site/split/class"]),
    st.fixed_dictionaries({"class": several, "site": several, "split": splits}),
    st.randoms(),
)
def test_a_full_tree_gives_back_its_layout(layout, levels, random):
    folders = [()]
    for level in layout.split("/"):
        folders = [(*path, name) for path in folders for name in levels[level]]
    random.shuffle(folders)
    assert spelt(detect_layout(folders)) == layout


@seeded
@given(st.lists(st.lists(st.sampled_from(["train", "Test", "a", "b", "site_1"]), max_size=4), min_size=1))
def test_any_tree_is_refused_with_valid_offers_or_keeps_splits_out_of_the_classes(paths):
    folders = [tuple(path) for path in paths]
    try:
        layout = detect_layout(folders)
    except SetupError as error:
        offers = re.findall(r"data\.layout=(\S+)", str(error))
        assert len({parse_layout(offer, "data.layout") for offer in offers}) >= 2
        return
    assert parse_layout(spelt(layout), "data.layout") == layout == detect_layout(folders[::-1])
    if "class" in layout and "split" not in layout:
        assert not {path[layout.index("class")] for path in folders} & {"train", "Test"}


@pytest.mark.parametrize("text", ["classes", "class/class", "", "split/"])
def test_a_misspelt_layout_is_refused(text):
    with pytest.raises(SetupError, match="use auto, flat"):
        parse_layout(text, "data.layout")
