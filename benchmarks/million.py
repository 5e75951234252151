"""A million clients against 10,000, with 100 a round under privacy: CPU time and memory. Linux only.

python benchmarks/million.py [--rounds 40] [--stack 100] [--top-k]

Each population runs in a process of its own, with a checkpoint and an epsilon in every round.
"""

import argparse
import multiprocessing
import tempfile
import time

import torch
from lightning import LightningModule
from measuring import megabytes
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from flight import Callback, Federation, LocalTraining
from flight.compression import TopK
from flight.conditions import Conditions
from flight.privacy import ClientDP
from flight.samplers import Poisson

POPULATIONS = (10_000, 1_000_000)
EXAMPLES, FEATURES, CLASSES = 4, 16, 4  # so little work in a visit that it can hide no cost of the server's


class Classifier(LightningModule):
    fastest_loop = "lean"

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, CLASSES))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


class Stopwatch(Callback):
    keeps_privacy = True

    def __init__(self):
        self.times, self.memory = [], []

    def on_row(self, row, run):
        self.times.append(time.process_time())
        self.memory.append(megabytes("VmRSS"))


def examples(count):
    x = torch.randn(count, FEATURES)
    return x, x[:, :CLASSES].argmax(dim=1)


def one_population(clients, rounds, stack, top_k):
    torch.manual_seed(0)
    model, test, empty = Classifier(), TensorDataset(*examples(1000)), megabytes("VmRSS")
    data = list(map(TensorDataset, *(column.split(EXAMPLES) for column in examples(EXAMPLES * clients))))
    with_data, began, watch = megabytes("VmRSS"), time.process_time(), Stopwatch()
    methods = [
        Conditions(dropout=0.1, spread=1),
        ClientDP(noise_multiplier=1, delta=1e-7),
        *[TopK(0.1)] * top_k,
    ]
    with tempfile.TemporaryDirectory() as folder:
        result = Federation(
            model,
            data,
            sampler=Poisson(),
            clients_per_round=100,
            local=LocalTraining(batch_size=EXAMPLES, stack=stack),
            callbacks=[*methods, watch],
            test_data=test,
            output=folder,
            accelerator="cpu",
            progress=False,
        ).fit(rounds)
    last = result.metrics.iloc[-1]
    return {
        "ms a round": 1000
        * (watch.times[-1] - watch.times[1])
        / (rounds - 1),  # round 1 loads the accountant
        "s of start-up": watch.times[0] - began,
        "MB of data": with_data - empty,
        "MB at the peak": megabytes("VmHWM"),
        "MB gained in the rounds": watch.memory[-1] - watch.memory[1],
        "epsilon": last["privacy/epsilon"],
        "top-1": last["test/top1"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--stack", type=int)
    parser.add_argument("--top-k", action="store_true", help="compress too, so that clients have state")
    args, times = parser.parse_args(), []
    for clients in POPULATIONS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            found = pool.apply(one_population, (clients, args.rounds, args.stack, args.top_k))
        print(
            f"{clients:,} clients: " + ", ".join(f"{value:.2f} {unit}" for unit, value in found.items()),
            flush=True,
        )
        times.append(found["ms a round"])
    print(f"Ratio of the mean CPU times a round: {times[1] / times[0]:.2f}")
