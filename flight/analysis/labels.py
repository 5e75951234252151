"""Short names for experiments, made of the settings in which they differ."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from flight.analysis.experiments import Experiment, identity
from flight.errors import SetupError, nearest
from flight.runfolder.record import METHOD, SOURCE, is_number
from flight.runfolder.settings import WEIGHTS_HASH, WEIGHTS_PLACES

OPTIONAL = ("personal", "conditions", "compression", "privacy")  # whose choice `none` is stored as null
_PARTS = ("method", "data", "model", "backbone", "update", "aggregator", "sampler", "byzantine")
ORDER = (*_PARTS, *OPTIONAL, "partition")
# The defaults of these groups follow the data, the model and the backbone.
RECIPE = ("augment.", "backbone.", "knn.", "local.", "model.")
DRIVERS = ("data.name", "model.name", "backbone.name")
NEVER_IMPLIED = ("local.epochs", "local.steps", *DRIVERS)
# Every choice in their group has these, so a choice's name says nothing about them.
COMMON = ("data.limit", "data.test_limit", "partition.holdout", "partition.set_aside", "partition.unseen")
MIRRORS = {"clients_per_round": "clients", "local.schedule_rounds": "rounds"}
# What flight reads off a module that was built in Python, beside the module's own arguments.
OBSERVED = ("model.optimizer.", "model.layers.", "model.layer_settings.")
UNSET = "unset"

Shown = dict[str, Any]


class Labels:
    """Which settings each experiment shows, and how they read. No two experiments read the same."""

    def __init__(
        self, experiments: Sequence[Experiment], show: Iterable[str], names: Mapping[str, str]
    ) -> None:
        self.experiments, self.names = experiments, names
        self.keys = sorted({key for each in experiments for key in each.settings}, key=_place)
        self.implied: list[str] = []
        self.derived: list[str] = []
        self.shown: dict[Experiment, Shown] = {each: {} for each in experiments}
        forced = {self.resolve(key) for key in show}
        for key in self.keys:
            for each in experiments if key in forced else self._needing(key):
                self.shown[each][key] = each.settings.get(key)
        self.meant = self._fold_into_methods(forced) if METHOD in forced else {}
        if not any(self.shown.values()):
            self._name_alone()
        self._separate()

    def resolve(self, key: str) -> str:
        """The setting that a user means: `partition` stands for `partition.name`."""
        for candidate in (key, f"{key}.name"):
            if candidate in self.keys:
                return candidate
        known = [known.removesuffix(".name") for known in self.keys]
        raise SetupError(f"{key} is not a setting that tells these runs' results apart.{nearest(key, known)}")

    def parts(self, shown: Shown) -> dict[str, str]:
        """Text by heading, such as {"aggregator": "feddyn (alpha=0.01)", "local.lr": "0.1"}."""
        parts = {}
        for key, value in shown.items():
            group, _, rest = key.partition(".")
            if rest == "name":
                own = [
                    f"{other.partition('.')[2]}={text(item)}"
                    for other, item in shown.items()
                    if other != key and other.startswith(f"{group}.")
                ]
                absent = "none" if group in OPTIONAL else UNSET
                name = absent if value is None else self.rename(str(value))
                parts[group] = name + (f" ({', '.join(own)})" if own else "")
            elif f"{group}.name" not in shown:
                parts[key] = text(value)
        return parts

    def line(self, shown: Shown) -> str:
        """The same on one line, where a name such as "fedavg" needs no heading but "none" does."""
        return ", ".join(
            part if shown.get(f"{key}.name") not in (None, "none") else f"{self.rename(key)}={part}"
            for key, part in self.parts(shown).items()
        )

    def of(self, experiment: Experiment) -> str:
        return self.line(self.shown[experiment]) or "all runs"

    def split(self, experiment: Experiment, columns: str | None) -> tuple[Shown, Shown]:
        """The settings that name its row, and those that name its column."""
        shown = self.shown[experiment]
        prefix = f"{self.resolve(columns).removesuffix('.name')}." if columns else None
        column = {key: value for key, value in shown.items() if prefix and f"{key}.".startswith(prefix)}
        return {key: value for key, value in shown.items() if key not in column}, column

    def rename(self, name: str) -> str:
        return self.names.get(name, name)

    def _needing(self, key: str) -> list[Experiment]:
        """The experiments in whose label `key` says something that the rest of the label does not."""
        name = f"{key.partition('.')[0]}.name"
        given = [] if key in (name, *COMMON) else [name]
        if key == SOURCE:
            given = [other for other in self.keys if other.startswith("data.") and other != SOURCE]
        elif key in MIRRORS and all(
            each.settings.get(key) in (None, each.settings.get(MIRRORS[key])) or each.untrained
            for each in self.experiments
        ):
            return []
        needing = self._varying(key, given)
        if key == "rounds" and len({each.settings.get(key) for each in needing} - {0}) == 1:
            # An untrained reference should not make every other label state its number of rounds.
            return [each for each in needing if each.untrained]
        if needing and key.startswith(RECIPE) and key not in NEVER_IMPLIED:
            for driver in DRIVERS:
                if not self._varying(key, [*given, driver]):
                    self.implied.append(key)
                    return []
        if needing and (sources := self._sources(key)) and not self._varying(key, sources):
            self.derived.append(key)
            return []
        return needing

    def _sources(self, key: str) -> list[str]:
        """For a value that flight records and the user does not set, the settings from which it usually follows."""
        if key == WEIGHTS_HASH:
            return [*WEIGHTS_PLACES, "backbone.name", "backbone.arch", "backbone.pretrained"]
        if _observed(key) and all(each.runs[0].from_python for each in self.experiments):
            return [other for other in self.keys if other.startswith("model.") and not _observed(other)]
        return []

    def _varying(self, key: str, given: Sequence[str]) -> list[Experiment]:
        """The experiments that differ in `key` from another one with the same `given` settings."""
        peers: dict[str, list[Experiment]] = defaultdict(list)
        for each in self.experiments:
            # How an untrained encoder would have trained is beside the point.
            idle = each.untrained and key.startswith("local.")
            peers[identity([idle, *(each.settings.get(other) for other in given)])].append(each)
        return [
            each
            for members in peers.values()
            if len({identity(member.settings.get(key)) for member in members}) > 1
            for each in members
        ]

    def _fold_into_methods(self, forced: set[str]) -> dict[str, Shown]:
        """Take out of the labels what follows from the method, and return it by method."""
        folded = [key for key in self.keys if key not in forced and not self._varying(key, [METHOD])]
        return {
            self.line({METHOD: shown[METHOD]}): {key: shown.pop(key) for key in folded if key in shown}
            for shown in self.shown.values()
        }

    def _name_alone(self) -> None:
        for each in self.experiments:
            keys = ("model.name", "update.name", "aggregator.name")
            self.shown[each] = {key: each.settings[key] for key in keys if key in each.settings}

    def _separate(self) -> None:
        counts = Counter(self.of(each) for each in self.experiments)
        for each in [each for each in self.experiments if counts[self.of(each)] > 1]:
            self.shown[each]["settings"] = (
                "#" + hashlib.sha256(identity(each.settings).encode()).hexdigest()[:8]
            )


def text(value: Any) -> str:
    """A setting as it reads in a label. Text that could pass for another kind of value is quoted."""
    if value is None:
        return UNSET
    if isinstance(value, str):
        if re.fullmatch("[0-9a-f]{16,}", value):
            return value[:12]
        return json.dumps(value) if re.fullmatch(rf"[-+.\de]*|true|false|{UNSET}", value) else value
    if (
        isinstance(value, list)
        and value
        and all(isinstance(item, str) and item.isidentifier() for item in value)
    ):
        return ", ".join(map(text, value))  # names, such as those of unseen sites
    return json.dumps(value, default=str, ensure_ascii=False)


def order(shown: Shown) -> list[tuple[Any, ...]]:
    """A sort key that puts 2 before 10."""
    return [
        (_place(key), 1, value, "")
        if is_number(value)
        else (_place(key), 0, 0, "" if value is None else str(value))
        for key, value in shown.items()
    ]


def _observed(key: str) -> bool:
    return f"{key}.".startswith(OBSERVED)


def _place(key: str) -> tuple[int, str, bool, str]:
    group, _, rest = key.partition(".")
    return ORDER.index(group) if group in ORDER else len(ORDER), group, rest != "name", rest
