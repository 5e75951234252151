"""The FedEMA paper's preset and pfl-research's CIFAR-10 benchmark on a GPU, as the command runs them.

FLIGHT_CIFAR10 may name a folder of CIFAR-10's images; otherwise torchvision's copy is downloaded. Times are by the
wall clock. As a program, this takes the names of the parts to run: compiled, plain, pfl.
"""

import itertools
import os
import statistics
import sys
import tempfile
import time
from unittest import mock

import torch
from rounds import pfl_rounds
from torch import nn

import flight
from flight.tracking import WandbTracker

ROOT = os.environ.get("FLIGHT_CIFAR10")
COMMON = [
    "local.loop=graph",
    "wandb.mode=disabled",
    "evaluate=[]",
    *(["data=folder", f"data.root={ROOT}"] if ROOT else []),
]


def now():
    torch.cuda.synchronize()
    return time.perf_counter()


def starts_of_rounds(line, rounds):
    """The experiment, and when each of its rounds began. Checkpoints and evaluations lie between those times."""
    marks = []
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(WandbTracker, "on_round_start", side_effect=lambda _: marks.append(now())),
    ):
        experiment = flight.build(
            [*line.split(), *COMMON, f"rounds={rounds}", "progress=false", f"output={folder}"]
        )
        experiment.federation.fit(rounds)
    return experiment, marks


def gaps(marks):
    return [later - earlier for earlier, later in itertools.pairwise(marks)]


def paper(compiled):
    line = (
        f"experiment=fedema_cifar10 precision=bf16-mixed local.schedule_rounds=100 local.compile={compiled}"
    )
    first, *later = gaps(starts_of_rounds(line, rounds=4 if compiled else 3)[1])
    seconds = statistics.median(later)
    return {
        "work": f"A round of the FedEMA paper's preset in bf16, {'compiled' if compiled else 'not compiled'}",
        "measured": f"{seconds:.1f} s ({first:.0f} s for the first)",
    }


def beside_pfl():
    experiment, marks = starts_of_rounds("experiment=pfl_cifar10", rounds=61)
    ours, with_scores = statistics.median(gaps(marks[20:])), statistics.fmean(gaps(marks[20:]))
    model = experiment.clients.model
    network = nn.Sequential(*model.backbone.net, model.head).to("cuda", memory_format=torch.contiguous_format)
    clients = [data.to("cuda").get_batch(torch.arange(len(data))) for data in experiment.clients.train]
    theirs = statistics.median(gaps(pfl_rounds(clients, 7, network, cohort=50, lr=0.1, clock=now)[1]))
    times = f"{1e3 * ours:.1f} ms, or {1e3 * with_scores:.1f} with evaluation, against {1e3 * theirs:.0f} ms"
    return {
        "work": "A round of pfl-research's CIFAR-10 benchmark",
        "measured": f"{theirs / ours:.1f} times as fast as pfl-research ({times})",
    }


PARTS = {"compiled": lambda: paper(True), "plain": lambda: paper(False), "pfl": beside_pfl}


def measure():
    if not torch.cuda.is_available():
        return [{"work": "The GPU benchmarks", "measured": "skipped: no CUDA device"}]
    return [part() for part in PARTS.values()]


if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        print(torch.cuda.get_device_name(), PARTS[name](), flush=True)
