"""From the name that a user gives a metric to the key that runs log."""

from collections.abc import Iterable, Sequence

from flight.analysis.experiments import Experiment
from flight.errors import SetupError, nearest
from flight.metrics import SITE, VOTERS, headline
from flight.runfolder.record import Record, Row

HEADLINES = ("test/top1", "knn/top1")
UNSEEN = "unseen/top1"


def logged(runs: Iterable[Record]) -> set[str]:
    """The keys of the per-round history that hold numbers."""
    return {
        key
        for run in runs
        for row in run.rows.values()
        for key, value in row.items()
        if value is None or isinstance(value, int | float)
    } - {"round"}


def evaluated(runs: Iterable[Record]) -> set[str]:
    """The keys that `flight evaluate` added."""
    return {key for run in runs for evaluation in run.evaluations.values() for key in evaluation.metrics}


def resolve(names: str | Sequence[str] | None, experiments: Sequence[Experiment]) -> list[str]:
    """The keys meant by `names`, or the headline scores. A key as it is logged wins over a short form."""
    runs = [run for experiment in experiments for run in experiment.runs]
    known = logged(runs) | evaluated(runs)
    offer = _offer(known)
    if not names:
        # A supervised run and a self-supervised one get a column each; their scores never share one.
        wanted = {_headline(experiment) for experiment in experiments}
        if keys := [key for key in HEADLINES if key in wanted]:
            held_out = len(keys) == 1 and all(UNSEEN in logged(each.runs) for each in experiments)
            return [*keys, UNSEEN] if held_out else keys
        if not known:
            raise SetupError("No run has logged a round yet.")
        raise SetupError(f"No run has {' or '.join(HEADLINES)}, so name a metric. {offer}")
    keys = []
    for name in [names] if isinstance(names, str) else names:
        if name not in known and f"eval/{name}" not in known:
            raise SetupError(f"No run has a number called {name}.{nearest(name, known)} {offer}")
        keys.append(name if name in known else f"eval/{name}")
    return list(dict.fromkeys(keys))


def without_votes(rows: dict[int, Row]) -> dict[int, Row]:
    """Without a `test/top1` that comes from kNN."""
    return {
        number: {key: row[key] for key in row if key != "test/top1"} if f"test/{VOTERS}" in row else row
        for number, row in rows.items()
    }


def _offer(known: set[str]) -> str:
    by_site = list(filter(None, map(SITE.fullmatch, known)))
    keys = {key for key in known if not key.startswith("client/")} - {match[0] for match in by_site}
    keys |= {f"{match['scope'] or ''}site/<name>/{match['score']}" for match in by_site}
    sites = f" Their sites are {', '.join(sorted({match['site'] for match in by_site}))}." if by_site else ""
    return f"These runs have: {', '.join(sorted(keys))}.{sites}"


def _headline(experiment: Experiment) -> str | None:
    return headline(HEADLINES, {key for run in experiment.runs for row in run.rows.values() for key in row})
