"""What the levels of a tree of folders mean: splits, sites or classes."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import zip_longest

from flight.data.checks import composed, listed
from flight.data.sources.listing import split_named
from flight.errors import SetupError

# The names of the folders above an image, from the top; and the meaning of each level.
Folders = tuple[str, ...]
Layout = tuple[str, ...]
LEVELS = ("split", "site", "class", "any")
_SITE = re.compile(r"(site|client|hospital|clinic|cent(er|re)|device|user|node)([-_ ]?\d+|[-_ ]\w)", re.I)
_SITE_FIRST = re.compile(r"(site|client|hospital|clinic|cent(er|re))(\w|[-_ ].+)", re.I)
_BATCH = re.compile(r"(batch|part|day|run|fold|session)[-_ ]?\d+|(19|20)\d\d([-_]\d\d){0,2}", re.I)
_ASIDE = re.compile(r".*(unlabel|pred).*", re.I)
_IMAGES = re.compile(r"images?|imgs?", re.I)
_MASKS = re.compile(r"(lung[-_ ])?(mask|segmentation|annotation|ground[-_ ]?truth|label)s?", re.I)


def parse_layout(text: object, setting: str, names: Collection[str] = ()) -> Layout:
    """A level may also be one of the folders' `names`, and then takes only the folders of that name."""
    levels = () if text == "flat" else tuple(composed(str(text)).split("/"))
    if set(levels) - {*LEVELS, *names} or any(levels.count(level) > 1 for level in LEVELS[:3]):
        raise SetupError(
            f"{setting}={text}: use auto, flat, or the folder levels from the top, such as class, "
            "split/class, site/class or site. A level called any is passed over, and one with a "
            "folder's name, as in class/images, leaves the other folders there out."
        )
    return levels


def spelt(layout: Layout) -> str:
    return "/".join(layout) or "flat"


def detect_layout(
    folders: Collection[Folders], setting: str = "data.layout", literal: bool = False
) -> Layout:
    """The layout of the folders that hold images. A tree that can be read in two ways is refused."""
    detector = _Detector(setting, literal)
    layout = detector.detect(set(folders), ())
    deeper = {split_named(name) for path in folders for name in path[len(layout) :]} - {None}
    if "split" not in layout and len(deeper) > 1:
        depth = min(
            at for path in folders for at, name in enumerate(path) if at >= len(layout) and split_named(name)
        )
        choices = {"any/" * (depth - len(layout)) + "split": "to keep them apart", "": "to pool them"}
        raise detector.ambiguous("there are split folders further down", layout, choices)
    return layout


def site_doubt(layout: Layout, sites: Collection[str], setting: str) -> str | None:
    """The refusal for detected sites whose names do not say so: cat/indoor has the shape of oslo/cat."""
    if all(_SITE.fullmatch(site) or _SITE_FIRST.fullmatch(site) for site in sites):
        return None
    as_classes = tuple("class" if level == "site" else level for level in layout[: layout.index("class")])
    choices = {spelt(layout): "if they are sites", spelt(as_classes): "if they are classes"}
    return str(
        _Detector(setting).ambiguous(f"{listed(sorted(sites))} could be sites or classes", (), choices)
    )


def _is_unsorted(name: str, folders: set[Folders], trained: set[Folders], splits: int) -> bool:
    """Whether a folder beside the splits is a heap of images, such as `unlabeled`, where they have classes."""
    (first, *more), known = (path for path in folders if path[0] == name), set().union(*trained)
    heap = not more and known.isdisjoint(first)
    return heap and len(trained) > 1 and (splits > 1 or bool(_ASIDE.fullmatch(name)))


def _split_offer(trained: set[Folders]) -> str:
    """The levels from the splits down to the first at which the training folders differ."""
    depth = next((at for at, names in enumerate(zip_longest(*trained)) if len(set(names)) > 1), 0)
    return "split" if trained == {()} else f"split/{'any/' * depth}class"


class _Detector:
    def __init__(self, setting: str, literal: bool = False) -> None:
        self.setting, self.literal = setting, literal

    def detect(self, folders: set[Folders], above: Layout) -> Layout:
        """Decide the top level of `folders`, which lie under the levels `above`, and go on below it."""
        tops = sorted({path[0] for path in folders if path})
        below = {path[1:] for path in folders if path}
        if not tops:
            while above[-1:] == ("any",):
                above = above[:-1]
            return above
        if () in folders:
            guess = "split/class" if "split" not in above and any(map(split_named, tops)) else "class"
            raise self.ambiguous(
                f"some images lie beside the folders {listed(tops)}",
                above,
                {guess: "to go by the folders", "": "to use every image without a label"},
            )
        if "split" not in above and (splits := [name for name in tops if split_named(name)]):
            trained = {path[1:] for path in folders if split_named(path[0]) == "train"}
            others = [name for name in tops if name not in splits]
            if not all(_is_unsorted(name, folders, trained, len(splits)) for name in others):
                raise self.ambiguous(
                    f"split names ({listed(splits)}) stand beside other folders ({listed(others)})",
                    above,
                    {_split_offer(trained): "to leave the others out", "class": "if all are classes"},
                )
            # Unlabelled training images may come with labelled test images.
            return self.detect(trained if trained - {()} else below - {()}, (*above, "split"))
        if len(tops) == 1 and not _SITE.fullmatch(tops[0]):
            return self.detect(below, (*above, "any"))
        if "site" in above:
            return (*above, "class")
        return self.sites_or_classes(folders, tops, above)

    def sites_or_classes(self, folders: set[Folders], tops: list[str], above: Layout) -> Layout:
        children: dict[str, set[str]] = defaultdict(set)
        for path in folders:
            children[path[0]].update(path[1:2])
        seconds = Counter(name for names in children.values() for name in names)
        holding = {path[0] for path in folders if len(path) == 1}
        named_as_sites = all(map(_SITE.fullmatch, tops))
        question = f"{listed(tops)} could be classes or sites"

        if "split" not in above and any(map(split_named, seconds)):
            if not holding and all(map(split_named, seconds)) and any(len(path) > 2 for path in folders):
                layout = self.detect({path[1:] for path in folders}, (*above, "site"))
                if "class" in layout:
                    return layout
            choices = {"class/split": "if they are classes", "site/split": "if they are sites"}
            if not all(map(split_named, seconds)):
                choices = {"site/split/class": "for sites with splits", "site/class": "for sites without"}
            raise self.ambiguous(question, above, choices)
        pictured = [name for name in seconds if not _MASKS.fullmatch(name)]
        if not self.literal and len(seconds) > len(pictured) == 1 and _IMAGES.fullmatch(pictured[0]):
            return (*above, "site" if named_as_sites else "class", pictured[0])
        if len(seconds) <= 1 and not named_as_sites:
            if not holding and len({path[2:3] for path in folders}) > 1:
                choices = {"class": "if they are classes", "site/any/class": "if they are sites"}
                raise self.ambiguous(question, above, choices)
            return (*above, "class")
        shared = any(count > 1 for count in seconds.values())
        if holding and not named_as_sites and not shared:
            if all(len(children[top]) == 1 for top in tops if top not in holding):
                return (*above, "class")
        elif not holding and len(seconds) > 1:
            batches = all(_SITE.fullmatch(name) or _BATCH.fullmatch(name) for name in seconds)
            if (shared or named_as_sites) and not batches:
                return (*above, "site", "class")
        choices = {"class": "if they are classes", "site": "if they are sites without labels"}
        if len(seconds) > 1:
            choices["site/class"] = f"if they are sites with the classes {listed(sorted(seconds), 3)}"
        raise self.ambiguous(question, above, choices)

    def ambiguous(self, cause: str, above: Layout, choices: dict[str, str]) -> SetupError:
        offers = (
            f"{self.setting}={spelt((*above, *filter(None, levels.split('/'))))} {reason}"
            for levels, reason in choices.items()
        )
        return SetupError(f"The layout of the folders is ambiguous: {cause}. Set {', or '.join(offers)}.")
