"""The server's mathematics: Bulyan beside Flower's, and how Bulyan and the similarity sampler scale.

Run it with `python benchmarks/server.py`, with `flwr` installed. It uses one thread and CPU time, and reads
peak memory from Linux's /proc.
"""

from types import SimpleNamespace

import numpy as np
import torch
from measuring import extra_megabytes, median_times

from flight import Round, Update
from flight.aggregators import FedAvg
from flight.aggregators.robust.bulyan import bulyan
from flight.core.store import ClientStore
from flight.samplers import ClusteredBySimilarity

CLIENTS, FAULTY = 23, 5
MLP_PARAMETERS = 199_210  # 784-200-200-10


def updates_of(parameters):
    updates = torch.randn(CLIENTS, parameters, generator=torch.Generator().manual_seed(0))
    updates[:FAULTY] *= -10
    return updates


def flower_bulyan(updates):
    from flwr.server.strategy.aggregate import aggregate_bulyan, aggregate_krum

    return aggregate_bulyan([([row], 1) for row in updates.numpy()], FAULTY, aggregate_krum, to_keep=0)[0]


def bulyan_beside_flower():
    updates = updates_of(1_000_000)
    # In float32, Flower's rounding decides a few near ties between values either side of the median.
    exact = updates[:, :200_000].double()
    np.testing.assert_allclose(bulyan(exact, FAULTY)[0], flower_bulyan(exact), atol=1e-12)
    differing = np.abs(bulyan(updates, FAULTY)[0].numpy() - flower_bulyan(updates)) > 1e-5
    if differing.mean() > 1e-5:
        raise RuntimeError(f"flight and Flower differ in {differing.sum()} coordinates.")
    ours, theirs = median_times(lambda: bulyan(updates, FAULTY), lambda: flower_bulyan(updates), repeats=3)
    memory = extra_megabytes(lambda: bulyan(updates, FAULTY))
    return {
        "work": "Bulyan, n = 23, f = 5, 1M parameters",
        "measured": f"{theirs / ours:.1f} times as fast as Flower's ({ours:.2f} s against {theirs:.2f} s); "
        f"{memory:.0f} MB beyond its input",
    }


def bulyan_at_scale():
    small, large = updates_of(1_000_000), updates_of(11_000_000)
    short, long = median_times(lambda: bulyan(small, FAULTY), lambda: bulyan(large, FAULTY), repeats=3)
    memory = extra_megabytes(lambda: bulyan(large, FAULTY)) - large[0].nbytes / 1e6
    return {
        "work": "Bulyan at 11M parameters",
        "measured": f"{long:.2f} s, {long / short:.1f} times the time at 1M; {memory:.0f} MB beyond input and output",
    }


def similarity_round(clients, cohort=10):
    """One round of a sampler that has heard from every client, with the history on disk."""
    plan = SimpleNamespace(
        seed=0, sizes=[60] * clients, clients=clients, clients_per_round=cohort, aggregator=FedAvg()
    )
    run, sampler = SimpleNamespace(plan=plan, store=ClientStore(None, 2**24)), ClusteredBySimilarity()
    round, generator = Round(run, 1), torch.Generator().manual_seed(0)
    sampler.setup(run)
    for client in range(clients):
        sampler.on_update(Update(client, torch.randn(MLP_PARAMETERS, generator=generator)), round)
    sampler.sample(round)
    updates = [Update(client, torch.randn(MLP_PARAMETERS, generator=generator)) for client in range(cohort)]

    def work():
        for update in updates:
            sampler.on_update(update, round)
        sampler.sample(round)

    return work


def similarity_at_scale():
    few, many = similarity_round(250), similarity_round(1000)
    short, long = median_times(few, many, repeats=3)
    less, more = extra_megabytes(few), extra_megabytes(many)
    return {
        "work": "Similarity sampler, 10 of 1,000 clients, 199k parameters, 797 MB of history on disk",
        "measured": f"{long:.2f} s a round, {long / short:.1f} times the time with 250 clients; "
        f"{more:.0f} MB against {less:.0f} MB",
    }


def measure():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return [bulyan_beside_flower(), bulyan_at_scale(), similarity_at_scale()]
    finally:
        torch.set_num_threads(threads)


if __name__ == "__main__":
    for row in measure():
        print("{work}: {measured}".format(**row))
