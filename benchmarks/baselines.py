"""The table of all supervised methods and the figure of privacy in docs/results-supervised.md.

    python benchmarks/baselines.py methods|privacy FOLDER [FASHION_MNIST_ROOT]

Every row gets the same budget: four settings, each run once under a seed of its own and scored on validation images.
The best is then run under three other seeds and scored on the test images. Each run's scores are kept in FOLDER, so
the command goes on where it was stopped, and several copies of it share the work.
"""

import json
import statistics
import sys
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from matplotlib.figure import Figure
from torch import nn
from torch.utils.data import ConcatDataset

from flight import Federation, LocalTraining, RunError, aggregators, rules
from flight.compression import Quantize, TopK
from flight.conditions import Conditions
from flight.data import load_images, partition
from flight.models import Optimizer, Supervised
from flight.privacy import ClientDP
from flight.samplers import Poisson

TUNING_SEED, SEEDS, ROUNDS = 100, (0, 1, 2), 50


def rates(**parts):
    """A method without a setting of its own spends its budget on the local rate."""
    return {
        f"rate {lr}": (lr, lambda: {key: make() for key, make in parts.items()})
        for lr in (0.03, 0.1, 0.3, 1.0)
    }


def grid(key, kind, name, values, **fixed):
    def parts(value):
        part = kind(**{name: value}, **fixed)
        return {key: part if key == "aggregator" else [part]}

    pairs = ((lr, value) for lr in (0.1, 0.3) for value in values)
    return {f"rate {lr}, `{name}` {value}": (lr, lambda value=value: parts(value)) for lr, value in pairs}


def late(how):
    return lambda: [Conditions(spread=1.0, deadline=20.0, late=how)]


METHODS = {
    "FedAvg": rates(),
    "FedProx": grid("aggregator", aggregators.FedProx, "mu", (0.01, 0.1)),
    "FedDyn": grid("aggregator", aggregators.FedDyn, "alpha", (0.01, 0.1)),
    "FedAvgM": grid("aggregator", aggregators.FedAvgM, "momentum", (0.5, 0.9)),
    "FedAdam": grid("aggregator", aggregators.FedAdam, "lr", (0.003, 0.01)),
    "FedYogi": grid("aggregator", aggregators.FedYogi, "lr", (0.003, 0.01)),
    "FedAdagrad": grid("aggregator", aggregators.FedAdagrad, "lr", (0.01, 0.03)),
    "SCAFFOLD": grid("aggregator", aggregators.Scaffold, "size_weighted", (False, True)),
    "FedNova": rates(aggregator=aggregators.FedNova),
    "MOON": grid("rules", rules.Moon, "mu", (0.1, 1.0)),
    "FedBuff, buffer 5": grid("aggregator", aggregators.FedBuff, "lr", (0.5, 1.0), buffer=5),
    "FedBN": rates(rules=lambda: [rules.FedBN()]),
    "FedPer": rates(rules=lambda: [rules.FedPer()]),
    "FedRep": grid("rules", rules.FedRep, "head_epochs", (1, 3)),
    "Ditto": grid("rules", rules.Ditto, "strength", (0.1, 1.0)),
    "Fine-tuning": grid("rules", rules.FineTune, "head", (None, "head")),
    "Each client alone": rates(aggregator=aggregators.Local),
    "FedAvg, top 1%": rates(callbacks=lambda: [TopK(0.01)]),
    "FedAvg, 4 bits": rates(callbacks=lambda: [Quantize(4)]),
    "FedAvg, 30% drop out": rates(callbacks=lambda: [Conditions(dropout=0.3)]),
    "FedAvg, late clients lost": rates(callbacks=late("drop")),
    "FedNova, late clients cut short": rates(aggregator=aggregators.FedNova, callbacks=late("partial")),
}


def private(epsilon):
    def parts(clip):
        return {"sampler": Poisson(), "callbacks": [ClientDP(clip, epsilon=epsilon)]}

    pairs = ((lr, clip) for lr in (0.1, 0.3) for clip in (0.1, 0.4))
    return {f"rate {lr}, `clip_norm` {clip}": (lr, lambda clip=clip: parts(clip)) for lr, clip in pairs}


EPSILONS = (0.5, 1, 2, 4, 8)
PRIVACY = {
    **{f"ε = {epsilon}": private(epsilon) for epsilon in EPSILONS},
    "No privacy": rates(sampler=Poisson),
}


@cache
def images():
    return load_images("fashion_mnist", **({"root": sys.argv[3]} if sys.argv[3:] else {}))


def classifier(seed, lr, *layers):
    torch.manual_seed(seed)
    backbone = nn.Sequential(nn.Flatten(), *(kind(*sizes) for kind, *sizes in layers), nn.ReLU())
    backbone.width, backbone.fastest_loop = layers[-1][-1], "lean"
    return Supervised(backbone, 10, optimizer=Optimizer(lr=lr, momentum=0.0, weight_decay=0.0))


def own_tests(counts, seed):
    """The test images, with each class dealt out in the shares that the clients have of it."""
    test, rng = images().test, np.random.default_rng(seed)
    owners = np.empty(len(test), dtype=int)
    for label, column in enumerate(counts.T):
        rows = np.flatnonzero(test.labels.numpy() == label)
        owners[rows] = rng.choice(len(counts), len(rows), p=column / column.sum())
    return [test.subset(np.flatnonzero(owners == client)) for client in range(len(counts))]


def run_method(seed, lr, parts):
    dealt = partition(images(), "dirichlet", clients=100, alpha=0.3, min_size=60, holdout=0.2, seed=seed)
    scored = dealt.holdout if seed == TUNING_SEED else own_tests(dealt.counts, seed)
    model = classifier(
        seed, lr, (nn.Linear, 784, 100), (nn.BatchNorm1d, 100), (nn.ReLU,), (nn.Linear, 100, 100)
    )
    local = LocalTraining(batch_size=32, schedule="cosine", clip_norm=10.0, loop="lean")
    options = {"clients_per_round": 10, "evaluate_every": ROUNDS, "seed": seed, "progress": False}
    rows = (
        Federation(model, dealt.train, local=local, client_test_data=scored, **options, **parts)
        .fit(ROUNDS)
        .metrics
    )
    last = rows.iloc[-1]
    return {
        "top1": last["test/top1"],
        "worst": last["test/top1_worst"],
        "MB up": rows["bytes/up"].sum() / 1e6,
    }


def run_private(seed, lr, parts):
    dealt = partition(images(), "dirichlet", clients=1000, alpha=0.3, sizes="equal", holdout=0.2, seed=seed)
    scored = ConcatDataset(dealt.holdout) if seed == TUNING_SEED else images().test
    model, local = classifier(seed, lr, (nn.Linear, 784, 32)), LocalTraining(batch_size=16, stack=50)
    options = {"clients_per_round": 100, "evaluate_every": ROUNDS, "seed": seed, "progress": False}
    last = (
        Federation(model, dealt.train, local=local, test_data=scored, **options, **parts)
        .fit(ROUNDS)
        .metrics.iloc[-1]
    )
    return {"top1": last["test/top1"], "noise multiplier": last.get("privacy/noise_multiplier", 0.0)}


def scores(path, run, seed, setting):
    """From the file, or from a new run. One that diverges has no accuracy."""
    if not path.exists():
        lr, parts = setting
        try:
            found = run(seed, lr, parts())
        except RunError as error:
            if "NaN" not in str(error) and "not finite" not in str(error):
                raise
            found = {"top1": float("nan")}
        path.with_suffix(".partial").write_text(json.dumps(found))
        path.with_suffix(".partial").replace(path)
    return json.loads(path.read_text())


def tuned(folder, run, settings):
    """The best setting's name, and its scores under each seed."""
    tried = [
        scores(folder / f"try{n}.json", run, TUNING_SEED, each) for n, each in enumerate(settings.values())
    ]
    best = list(settings)[np.nanargmax([each["top1"] for each in tried])]
    return best, [scores(folder / f"seed{seed}.json", run, seed, settings[best]) for seed in SEEDS]


def table(folder, run, rows):
    results = {}
    for wait in (0, -1):  # first the rows that nobody else is working on
        for name, settings in rows.items():
            (place := folder / "".join(filter(str.isalnum, name))).mkdir(parents=True, exist_ok=True)
            try:
                with FileLock(place / "lock", timeout=wait):
                    results[name] = tuned(place, run, settings)
            except Timeout:
                continue
    for name in rows:
        best, seeds = results[name]
        columns = {key: [each.get(key, np.nan) for each in seeds] for key in max(seeds, key=len)}
        cells = (f"{np.mean(values):.2f} ± {np.std(values, ddof=1):.2f}" for values in columns.values())
        print(f"| {name} | {best} | {' | '.join(cells)} |")
    return {name: [each["top1"] for each in results[name][1]] for name in rows}


def plot(accuracies, path):
    *curve, plain = accuracies.values()
    axes = Figure(figsize=(5, 3.2), layout="constrained").subplots()
    means, spreads = (list(map(measure, curve)) for measure in (statistics.mean, statistics.stdev))
    axes.errorbar(EPSILONS, means, spreads, marker="o", capsize=3, label="client-level privacy")
    axes.axhline(statistics.mean(plain), color="grey", linestyle="--", label="no privacy")
    axes.set(xscale="log", xlabel="epsilon at delta = 1e-5", ylabel="test accuracy (%)")
    axes.set_xticks(EPSILONS, map(str, EPSILONS))
    axes.minorticks_off()
    axes.legend()
    axes.figure.savefig(path, dpi=130)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "local.drop_last discards|.* has no example")
    part, folder = sys.argv[1], Path(sys.argv[2])
    if part == "methods":
        table(folder / part, run_method, METHODS)
    else:
        plot(table(folder / part, run_private, PRIVACY), folder / "privacy.png")
