"""What is known of one run, whether it was read from a folder or from W&B."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from flight.errors import SetupError
from flight.metrics import MODES
from flight.runfolder.layout import FORMAT
from flight.runfolder.settings import INIT_RUN, WEIGHTS_HASH, essential, flatten

STATUSES = ("running", "finished", "interrupted", "failed")
SOURCE = "data.fingerprint"
METHOD = "method.name"  # a preset is no setting, so its experiments have this only if it is to be shown
UNSWEPT = "flight_settings"  # in the W&B config of a sweep's trial: all settings, as a sweep replaces those it draws
# Entries of the summary.
DIRECTIONS = "directions"  # by key, 1 or -1, for the metrics that declared whether more is better
CLIENT_NAMES = "client_names"  # by id, if the clients have any
TRAINED_ON = "trained_on"  # by prefix, how many scored examples were also trained on

Row = dict[str, Any]


@dataclass(frozen=True)
class Evaluation:
    round: int | None
    settings: dict[str, Any]
    metrics: dict[str, Any]
    doubt: str = ""  # about its test images


@dataclass(frozen=True)
class Record:
    location: str
    config: dict[str, Any]
    status: str  # one of STATUSES, or "incomplete" if a run that claims to be finished lacks rounds
    detail: str  # why it did not finish, or why it stopped early
    source: str | None
    version: str | None
    rows: dict[int, Row]  # by round, in order
    evaluations: dict[str, Evaluation]
    idle_rounds: int = 0  # that changed no weight
    trained: bool = True  # false if rounds were played and all were idle
    directions: dict[str, int] = field(default_factory=dict)
    trained_on: dict[str, int] = field(default_factory=dict)
    client_names: list[str] = field(default_factory=list)

    @property
    def seed(self) -> int:
        return self.config["seed"]

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    @property
    def round(self) -> int | None:
        return max(self.rows, default=None)

    @property
    def last(self) -> Row:
        return self.rows[max(self.rows)] if self.rows else {}

    @property
    def from_python(self) -> bool:
        """Its settings describe a Federation's objects, and say nothing of its data unless the user did."""
        return (
            "callbacks" in self.config and "wandb" not in self.config
        )  # only config files give that section

    @property
    def settings(self) -> dict[str, Any]:
        settings = essential(self.config, without=("seed",))
        if self.from_python:
            # On the command line these name presets. Here they may be all that tells two runs apart.
            names = {METHOD: self.config.get("method"), "experiment": self.config.get("experiment")}
            settings |= {key: name for key, name in names.items() if name is not None}
        return canonical(settings)

    @property
    def paired_settings(self) -> dict[str, Any]:
        """If it started from a run of its own seed, these name that run's experiment instead of its weights."""
        settings, earlier = self.settings, self.config.get(INIT_RUN)
        if not isinstance(earlier, dict) or earlier.get("seed") != self.seed:
            return settings
        settings.pop(WEIGHTS_HASH, None)
        return settings | {"init": earlier.get("experiment")}


def make_record(
    location: str, config: dict[str, Any], summary: Mapping[str, Any], rows: dict[int, Row], evaluations: Any
) -> Record:
    """Check the parts of a run against each other. Only a complete history counts as finished."""
    check_format(location, summary)
    status = summary.get("status")
    if status not in STATUSES:
        raise SetupError(f"{location}: the status is {status!r}, not one of {', '.join(STATUSES)}.")
    if not is_whole(config.get("seed")):
        raise SetupError(f"{location}: the settings give seed={config.get('seed')!r}, not a whole number.")
    detail = str(summary.get("error") or summary.get("stop_reason") or "").strip().partition("\n")[0]
    if status == "finished" and (flaw := _flaw(config, summary, rows)):
        status, detail = "incomplete", flaw
    played = [row for number, row in rows.items() if number]
    idle = (
        int(summary["idle_rounds"]) if is_whole(summary.get("idle_rounds")) else sum(map(_was_idle, played))
    )
    trained = summary.get("trained")
    versions = dict.fromkeys([summary.get("began_under"), (summary.get("versions") or {}).get("flight")])
    return Record(
        location,
        canonical(config),
        status,
        detail,
        source=summary.get("source"),
        version=" then ".join(str(version) for version in versions if version) or None,
        rows=dict(sorted(rows.items())),
        evaluations=_evaluations(location, evaluations),
        idle_rounds=idle,
        trained=trained if isinstance(trained, bool) else not played or idle < len(played),
        directions=_stopping_mode(config) | _whole_numbers(summary.get(DIRECTIONS)),
        trained_on=_whole_numbers(summary.get(TRAINED_ON)),
        client_names=list(map(str, names)) if isinstance(names := summary.get(CLIENT_NAMES), list) else [],
    )


def _was_idle(row: Row) -> bool:
    """What a row shows of a round that changed no weight, for a run that did not count them itself."""
    return row.get("updates/accepted") == 0 or bool(row.get("robust/skipped")) or row.get("update/norm") == 0


def _stopping_mode(config: Mapping[str, Any]) -> dict[str, int]:
    """The direction that early stopping was given, in config files or as a callback."""
    callbacks = config.get("callbacks")
    sections = [config.get("early_stopping"), *(callbacks.values() if isinstance(callbacks, dict) else ())]
    return {
        str(section["monitor"]): MODES[section["mode"]]
        for section in sections
        if isinstance(section, dict) and section.get("patience") and "monitor" in section
        if section.get("mode") in tuple(MODES)
    }


def _whole_numbers(section: Any) -> dict[str, int]:
    entries = section.items() if isinstance(section, Mapping) else ()
    return {key: int(value) for key, value in entries if is_whole(value)}


def check_format(location: str, summary: Mapping[str, Any]) -> None:
    found = summary.get("format", FORMAT)
    if not is_whole(found) or found > FORMAT:
        raise SetupError(
            f"{location} has format {found!r}, and this flight reads formats up to {FORMAT}. Upgrade flight."
        )


def _flaw(config: Mapping[str, Any], summary: Mapping[str, Any], rows: dict[int, Row]) -> str:
    stated = (
        summary.get("round") if summary.get("stop_reason") else config.get("rounds", summary.get("rounds"))
    )
    end = summary.get("round") if stated is None else stated
    if not is_whole(end):
        return "it does not say how many rounds it ran"
    if missing := sorted(set(range(int(end or 0) + 1)) - rows.keys()):
        return f"its history lacks {len(missing)} of rounds 0 to {end}, from round {missing[0]}"
    return f"its history goes past round {end}" if max(rows, default=-1) != end else ""


def _evaluations(location: str, content: Any) -> dict[str, Evaluation]:
    if not isinstance(content, dict):
        raise SetupError(f"{location}: the evaluations are damaged. Run `flight evaluate` again.")
    found = {}
    for name, entry in content.items():
        if not isinstance(entry, dict) or not all(
            isinstance(entry.get(part), dict) for part in ("settings", "metrics")
        ):
            raise SetupError(f"{location}: the evaluation {name} is damaged. Run `flight evaluate` again.")
        settings = {"protocol": entry.get("protocol"), **flatten(canonical(entry["settings"]))}
        if "data.name" in settings:  # another data set, which may have changed under the same path
            settings[SOURCE] = entry.get("details", {}).get("source")
        given = {key: value for key, value in settings.items() if value is not None}
        found[name] = Evaluation(canonical(entry.get("round")), given, entry["metrics"], _doubt(entry))
    return found


def is_unchecked(entry: Mapping[str, Any]) -> bool:
    """Whether an evaluation on a user's images was stored by a version that did not look for trained ones."""
    data = entry["settings"].get("data")
    named = data.get("name") if isinstance(data, dict) else None
    return named in ("folder", "manifest") and TRAINED_ON not in entry.get("details", {})


def _doubt(entry: Mapping[str, Any]) -> str:
    count = entry.get("details", {}).get(TRAINED_ON, 0)
    if is_unchecked(entry):
        return "was not checked for test images that the run trained on; repeat its `flight evaluate` command"
    if count is None:
        return "may be tested on images that the run trained on"
    return f"is tested on {count} images that the run trained on" if count else ""


def canonical(value: Any) -> Any:
    """Make 1.0 and 1 the same setting: the command line takes either, and W&B returns 1 for both."""
    if isinstance(value, dict):
        return {str(key): canonical(item) for key, item in value.items()}
    if isinstance(value, list):
        return [canonical(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def is_whole(value: Any) -> bool:
    return is_number(value) and value == int(value)


def number(value: Any) -> float:
    """A logged value as a float. Null, infinity and text are NaN; a flag is 0 or 1."""
    return float(value) if is_number(value) or isinstance(value, bool) else math.nan
