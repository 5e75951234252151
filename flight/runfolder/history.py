"""Under which version and with which code a run's rounds were played, and what to say when it goes on with others."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from flight import __version__
from flight.runfolder import sources
from flight.runfolder.checkpoint import Checkpoint

BEGAN_UNDER, CODE = "began_under", "code"  # in summary.json


def history(saved: Checkpoint | None, code: Mapping[str, Any], plays: bool) -> dict[str, Any]:
    """The summary's entries. The list of code grows whenever other code `plays` the next rounds."""
    if saved is None:
        return {BEGAN_UNDER: __version__, CODE: [{"from_round": 0, **code}]}
    listed = list(saved.summary.get(CODE, ()))
    if plays and (not listed or {**listed[-1], **code} != listed[-1]):
        listed.append({"from_round": saved.round + 1, **code})
    return {BEGAN_UNDER: _began_under(saved), CODE: listed}


def changes(saved: Checkpoint, code: Mapping[str, Any], folder: Path) -> Iterator[str]:
    """A warning for each way in which the stored rounds come from other code than the present."""
    if (began := _began_under(saved)) != __version__:
        coarse = (
            " That version recorded no code, no values inside objects and no callback that acts only through "
            "its rules, so a change to those is not noticed now."
        )
        yield (
            f"{folder} began under flight {began}, and this is {__version__}. Its stored rounds keep whatever "
            f"has been corrected since.{coarse if saved.in_outline else ''}"
        )
    listed = saved.summary.get(CODE, ())
    comparable = [old for old in listed if old["python"] == code["python"]]
    if edited := sorted({name for old in comparable for name in sources.edits(old, code)}):
        commit = f" It began at commit {listed[0]['commit'][:12]}." if listed[0]["commit"] else ""
        yield (
            f"Your code was edited since {folder} began: the source or the value of {_some(edited)} has changed. "
            f"Its stored rounds are kept, and were not all played with the present code.{commit} "
            "To start again, use overwrite=True or --overwrite, or name another `output`."
        )
    elif listed and listed[-1]["hashes"] and listed[-1] not in comparable:
        yield f"{folder} ran under Python {listed[-1]['python']}, so an edit to your code since is not noticed."


def idle_in(rows: Sequence[Mapping[str, Any]], personal: bool) -> list[int]:
    """The rounds that changed no weight, as far as the rows of a run that did not record them tell."""

    def idle(row: Mapping[str, Any]) -> bool:
        unmoved = row.get("update/norm") == 0 or bool(row.get("robust/skipped"))
        return row.get("updates/accepted") == 0 or (unmoved and not personal)

    return [row["round"] for row in rows if idle(row)]


def _began_under(saved: Checkpoint) -> str:
    return saved.summary.get(BEGAN_UNDER, saved.environment["flight"])


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
