"""Memory against the number of clients, and time against the number of workers. Linux only.

python benchmarks/scale.py memory    # needs 9 GB of temporary disk
python benchmarks/scale.py workers   # needs two idle cores
python benchmarks/scale.py sampler   # needs 4 GB of memory and 3 GB of temporary disk
"""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile

import torch
from measuring import megabytes

from flight import Callback, Federation, LocalTraining
from flight.aggregators import FedDyn
from flight.data import Augment, ImageSet
from flight.models import BYOL, Backbone, Supervised
from flight.samplers import ClusteredBySimilarity, ClusteredBySize


class Census(Callback):
    def __init__(self):
        self.rounds = {}

    def on_row(self, row, run):
        self.rounds[row["round"]] = (round(megabytes("VmRSS")), len(os.listdir("/proc/self/fd")))


def one_population(clients, rounds=200):
    """FedDyn on the MLP, with 60,000 random images dealt to the clients and 100 clients a round."""
    images = ImageSet(
        torch.randint(256, (60_000, 1, 28, 28), dtype=torch.uint8), torch.randint(10, (60_000,))
    )
    data, census = [images.subset(rows) for rows in torch.arange(60_000).chunk(clients)], Census()
    with tempfile.TemporaryDirectory() as folder:
        Federation(
            Supervised(Backbone("mlp", channels=1, size=28), 10),
            data,
            aggregator=FedDyn(),
            clients_per_round=100,
            local=LocalTraining(steps=1, batch_size=6, loop="lean"),
            callbacks=[census],
            output=folder,
            accelerator="cpu",
            progress=False,
        ).fit(rounds)
    print(
        json.dumps(
            {"peak": round(megabytes("VmHWM")), "course": [census.rounds[r] for r in (20, 100, rounds)]}
        )
    )


def memory():
    peaks = []
    for clients in (1_000, 10_000):
        found = json.loads(subprocess.check_output([sys.executable, __file__, "population", str(clients)]))
        print(
            f"{clients} clients: peak {found['peak']} MB; (MB, open files) in rounds 20, 100, 200: {found['course']}"
        )
        peaks.append(found["peak"])
    print(f"Ratio of the peaks: {peaks[1] / peaks[0]:.2f}")


def sampler_peak(sampler, checkpoints, clients=12_000):
    """Two rounds of 10 clients, out of as many as the similarity sampler takes, with a tiny MLP."""
    images = ImageSet(torch.randint(256, (clients, 1, 4, 4), dtype=torch.uint8), torch.arange(clients) % 2)
    with tempfile.TemporaryDirectory() as folder:
        Federation(
            Supervised(Backbone("mlp", channels=1, size=4, widths=[4]), 2),
            [images.subset(rows) for rows in torch.arange(clients).split(1)],
            sampler=sampler(),
            clients_per_round=10,
            output=folder if checkpoints else None,
            accelerator="cpu",
            progress=False,
        ).fit(rounds=2)
    return megabytes("VmHWM")


def sampler():
    for checkpoints in (False, True):
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            by_size, by_similarity = (
                pool.apply(sampler_peak, (kind, checkpoints))
                for kind in (ClusteredBySize, ClusteredBySimilarity)
            )
        print(f"Checkpoints {checkpoints}: {by_similarity - by_size:.0f} MB above the sampler by size")


def round_times(workers, rounds=4):
    """BYOL with the small CNN on four clients of 768 images. Wall-clock time, without the first round."""
    data = [ImageSet(torch.randint(256, (768, 3, 32, 32), dtype=torch.uint8)) for _ in range(4)]
    options = {"workers": workers, "evaluate_every": rounds, "accelerator": "cpu", "progress": False}
    result = Federation(BYOL(Backbone("cnn"), augment=Augment()), data, **options).fit(rounds)
    return result.metrics["time/round"][2:].tolist()


def beside_another_run():
    """Two cores may share caches or execution units, and then no program can be twice as fast on them."""
    other = multiprocessing.get_context("fork").Process(target=round_times, args=(1, 10**6))
    other.start()
    try:
        return round_times(1)
    finally:
        other.kill()
        other.join()


def workers(repeats=6):
    torch.set_num_threads(1)
    times = [], [], []
    for _ in range(repeats):
        for own, measured in zip(times, (round_times(1), round_times(2), beside_another_run()), strict=True):
            own.extend(measured)
    one, two, crowded = map(statistics.median, times)
    print(f"One worker {one:.2f} s a round, two {two:.2f} s: {one / two:.2f} times as fast")
    print(
        f"One worker beside an independent run takes {crowded:.2f} s: these cores allow {2 * one / crowded:.2f}"
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["population"]:
        one_population(int(sys.argv[2]))
    elif sys.argv[1:] in (["memory"], ["workers"], ["sampler"]):
        {"memory": memory, "workers": workers, "sampler": sampler}[sys.argv[1]]()
    else:
        sys.exit(__doc__)
