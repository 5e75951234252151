"""Reading runs back from a W&B project through its public API."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from flight.analysis.runs import Runs
from flight.errors import SetupError
from flight.runfolder.record import UNSWEPT, Record, Row, is_whole, make_record

EVALUATED = (
    "knn/",
    "test/",
    "val/",
    "site/",
    "unseen/",
    "global/",
    "features/",
    "projection/",
    "time/evaluation",
)
NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def read_wandb(project: str, filters: Mapping[str, Any] | None = None, *, api: Any = None) -> Runs:
    """Read the runs of a W&B project, with every round of their history.

    Of two finished copies of a run, the older is used.

    Args:
        project: The project, as "entity/name".
        filters: A query for `wandb.Api.runs`, such as `{"tags": "paper"}`. By default every run is read.
        api: A `wandb.Api` to use instead of the default one.

    Returns:
        The runs, grouped into experiments as `read_runs` groups those in folders.
    """
    if api is None:
        import wandb

        api = wandb.Api()
    records, notes = [], []
    for run in api.runs(project, filters=dict(filters or {}), order="+created_at", per_page=50, lazy=False):
        location = f"{project}/{run.id}"
        if "seed" in run.config and ("rounds" in run.config or "status" in run.summary_metrics):
            records.append(_read(location, run))
        else:
            notes.append(f"{location} is left out: it is not a flight run.")
    if not records:
        raise SetupError(f"{project} has no flight runs{' that match the filters' if filters else ''}.")
    return Runs(records, notes)


def _read(location: str, run: Any) -> Record:
    summary = {"status": "running", **run.summary_metrics}
    if summary["status"] == "running" and run.state in ("crashed", "failed", "killed"):
        summary.update(status="failed", error=f"W&B marks it as {run.state}")
    try:
        evaluations = json.loads(summary.get("evaluations") or "{}")
    except (TypeError, ValueError) as error:
        raise SetupError(f"{location}: the evaluations in its summary are not JSON.") from error
    own = {key: value for key, value in run.config.items() if not key.startswith("_")}
    config = own.get(UNSWEPT, own)
    # `history()` samples, `keys=` drops the rows that lack one of them, and the cache can predate a restart.
    rows = _rows(run.scan_history(page_size=1000, use_cache=False))
    return make_record(location, config, summary, rows, evaluations)


def _rows(history: Iterable[Row]) -> dict[int, Row]:
    rows: dict[int, Row] = {}
    for logged in history:
        if not is_whole(logged.get("round")):
            continue
        # A round can come twice: replayed after a restart, or with media logged beside it.
        row = rows.setdefault(int(logged["round"]), {})
        evaluated = logged.get("time/evaluation") is not None
        for key, value in logged.items():
            if key.startswith(("_", "eval/")) or "/eval/" in key or isinstance(value, dict):
                continue
            if value is not None:
                row[key] = None if value in NOT_FINITE else value
            elif evaluated or not key.startswith(EVALUATED):
                # The server may pad a row with nulls, so a null score is real only in an evaluated round.
                row.setdefault(key, None)
    return rows
