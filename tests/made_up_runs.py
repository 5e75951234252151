"""Run folders written by hand, so that every number in a table can be checked by hand."""

import json

import yaml

DEFAULTS = {
    "data.name": "digits",
    "model.name": "byol",
    "update.name": "replace",
    "aggregator.name": "fedavg",
    "partition.name": "iid",
    "local.lr": 0.1,
    "workers": 1,
}


def nested(flat):
    tree = {}
    for key, value in flat.items():
        group, _, rest = key.rpartition(".")
        (tree.setdefault(group, {}) if group else tree)[rest] = value
    return tree


def write_run(folder, scores, settings=None, *, seed=0, key="knn/top1", extra=None, linear=None, **summary):
    """`scores` holds `key` from round 0 on, and `extra` more keys likewise. Each round costs 2 MB."""
    folder.mkdir(parents=True)
    end = len(scores) - 1
    config = nested({**DEFAULTS, "rounds": end, "seed": seed, **(settings or {})})
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    columns = {key: scores, "bytes/total": [2_000_000 * at for at in range(end + 1)], **(extra or {})}
    rows = [
        {"round": at} | {name: values[at] for name, values in columns.items() if values[at] is not ...}
        for at in range(end + 1)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    summary = {"format": 1, "status": "finished", "round": end, "source": "a" * 64} | summary
    (folder / "summary.json").write_text(json.dumps(summary))
    if linear is not None:
        add_evaluation(folder, linear, round=end, seed=seed)
    return folder


def add_evaluation(folder, top1, *, round, more=None, **settings):
    entry = {
        "protocol": "linear",
        "round": round,
        "settings": {"epochs": 200} | settings,
        "metrics": {"eval/linear/top1": top1} | (more or {}),
    }
    (folder / "evaluations.json").write_text(json.dumps({"linear": entry}))


def write_seeds(root, name, finals, settings=None, **options):
    """One run of two rounds for each of `finals`, its last score."""
    return [
        write_run(root / f"{name}-{seed}", [10, final - 5, final], settings, seed=seed, **options)
        for seed, final in enumerate(finals)
    ]


def cells(table):
    """(mean, n) by label, for a table of one column."""
    return {line.label: (line.mean, line.n) for line in table.frame().itertuples()}
