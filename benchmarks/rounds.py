"""Rounds of many small clients: flight beside a bare PyTorch loop and pfl-research, and FedDyn beside FedAvg.

The images are random, in Fashion-MNIST's shape: the time does not depend on their values.
"""

import contextlib
import io
import itertools
import statistics
import tempfile
import time

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from flight import Callback, ClientRule, Federation, LocalTraining
from flight.aggregators import FedAvg, FedDyn
from flight.models import Backbone, Supervised

LR, BATCH, COHORT = 0.05, 10, 100
ROUNDS = 3  # in each repeat; the first is not timed, as pfl evaluates in it


def clients_of(count, size, side=28):
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(count, size, 1, side, side, generator=generator)
    return list(zip(images, torch.randint(10, (count, size), generator=generator), strict=True))


def classifier(side=28):
    """The MLP 784-200-200-10, or for images of 8 px the MLP 64-32-10."""
    torch.manual_seed(0)
    return Supervised(Backbone("mlp", channels=1, size=side, widths=[200, 200] if side == 28 else [32]), 10)


def side_of(clients):
    return clients[0][0].shape[-1]


def network(side=28):
    model = classifier(side)
    return nn.Sequential(*model.backbone.net, model.head)


class Clock(Callback):
    """Marks the very end of each round, after its row and its checkpoint."""

    def __init__(self):
        self.marks = []

    def on_row(self, row, run):
        if row["round"]:
            self.marks.append(time.process_time())


def flight_rounds(clients, rounds=ROUNDS, loop="lean", batch=BATCH, cohort=COHORT, stack=None, **options):
    clock, data = Clock(), [TensorDataset(*client) for client in clients]
    local = LocalTraining(epochs=1, batch_size=batch, loop=loop, stack=stack)
    options.update(
        callbacks=[clock], clients_per_round=cohort, local=local, accelerator="cpu", progress=False
    )
    return Federation(classifier(side_of(clients)), data, **options).fit(rounds).model, clock.marks


def flight_rounds_with_folder(clients):
    with tempfile.TemporaryDirectory() as folder:
        return flight_rounds(clients, output=folder)


def bare_rounds(clients, rounds=ROUNDS, shuffle=True):
    model, marks = network(side_of(clients)), []
    parameters = list(model.parameters())
    server = [parameter.detach().clone() for parameter in parameters]
    for _ in range(rounds):
        mean = [torch.zeros_like(value) for value in server]
        for client in torch.randperm(len(clients))[:COHORT].tolist():
            images, labels = clients[client]
            with torch.no_grad():
                for parameter, value in zip(parameters, server, strict=True):
                    parameter.copy_(value)
            optimizer = torch.optim.SGD(parameters, LR)
            for rows in (torch.randperm if shuffle else torch.arange)(len(labels)).split(BATCH):
                optimizer.zero_grad()
                F.cross_entropy(model(images[rows]), labels[rows]).backward()
                optimizer.step()
            for total, parameter in zip(mean, parameters, strict=True):
                total.add_(parameter.detach(), alpha=1 / COHORT)
        server = mean
        marks.append(time.process_time())
    model.load_state_dict(dict(zip(model.state_dict(), server, strict=True)))
    return model, marks


def pfl_rounds(clients, rounds=ROUNDS, model=None, cohort=COHORT, lr=LR, clock=time.process_time):
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.metrics import Metrics, Weighted
    from pfl.model.pytorch import PyTorchModel

    class Timer(TrainingProcessCallback):
        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            marks.append(clock())
            return False, Metrics()

    model, marks = network() if model is None else model, []
    model.loss = lambda images, labels: F.cross_entropy(model(images), labels)
    model.metrics = lambda images, labels: {"examples": Weighted(len(labels), 1)}
    order = itertools.cycle(torch.randperm(len(clients)).tolist())
    data = FederatedDataset(lambda client: Dataset(clients[client], user_id=client), lambda: next(order))
    with contextlib.redirect_stdout(io.StringIO()):
        FederatedAveraging().run(
            NNAlgorithmParams(
                rounds, evaluation_frequency=10**6, train_cohort_size=cohort, val_cohort_size=0
            ),
            SimulatedBackend(data, None),
            PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), 1.0)),
            NNTrainHyperParams(local_batch_size=BATCH, local_num_epochs=1, local_learning_rate=lr),
            NNEvalHyperParams(local_batch_size=None),
            callbacks=[Timer()],
        )
    return model, marks


def check_that_all_compute_the_same(clients):
    """Replay one of flight's rounds, with its clients and their order of examples."""

    class Record(ClientRule):
        def on_batch(self, batch, visit):
            seen.setdefault(visit.client, []).append(batch)
            return batch

    seen = {}
    ours, _ = flight_rounds(clients, rounds=1, rules=[Record()])
    replay = [tuple(map(torch.cat, zip(*batches, strict=True))) for batches in seen.values()]
    for theirs, _ in (bare_rounds(replay, rounds=1, shuffle=False), pfl_rounds(replay, rounds=1)):
        torch.testing.assert_close(list(ours.parameters()), list(theirs.parameters()), atol=1e-6, rtol=0)
    assert not torch.allclose(ours.head.weight, classifier().head.weight, atol=1e-4)


def seconds_a_round(*ways, repeats):
    times = [[] for _ in ways]
    for _ in range(repeats):
        for way, own in zip(ways, times, strict=True):
            own.extend(later - earlier for earlier, later in itertools.pairwise(way()[1]))
    return [statistics.median(own) for own in times]


def measure(repeats=31):
    clients = clients_of(1000, 60)
    check_that_all_compute_the_same(clients)
    ways = (flight_rounds, bare_rounds, pfl_rounds, flight_rounds_with_folder)
    lean, bare, pfl, saved = seconds_a_round(*(lambda way=way: way(clients) for way in ways), repeats=repeats)
    (trainer,) = seconds_a_round(lambda: flight_rounds(clients, loop="lightning"), repeats=3)

    larger = clients_of(20, 600)
    options = {"rounds": 5, "batch": 50, "cohort": 20}
    fedavg, feddyn = seconds_a_round(
        lambda: flight_rounds(larger, aggregator=FedAvg(), **options),
        lambda: flight_rounds(larger, aggregator=FedDyn(), **options),
        repeats=repeats // 3,
    )
    rows = {
        "A round of 100 out of 1,000 small clients": (
            f"{lean / bare:.2f} times the time of a bare loop ({lean:.2f} s against {bare:.2f} s), "
            f"and {pfl / lean:.2f} times as fast as pfl-research ({pfl:.2f} s)"
        ),
        "The same with a checkpoint each round": f"{saved / bare:.2f} times the time of the bare loop",
        "The same under a real Trainer": f"{trainer / bare:.1f} times the time of the bare loop",
        "FedDyn, 600 images a client": f"{feddyn / fedavg:.2f} times the time of FedAvg",
    }
    return [{"work": work, "measured": measured} for work, measured in rows.items()]
