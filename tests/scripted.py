"""Real federations of a few numbers, whose clients return what a test dictates."""

import torch
from lightning import LightningModule
from torch import nn
from torch.utils.data import TensorDataset

from flight import Callback, ClientRule, Federation, LocalTraining, Sampler


def vector(values):
    return torch.as_tensor(values, dtype=torch.float64)


def close(actual, expected, tolerance=1e-8):
    torch.testing.assert_close(vector(actual), vector(expected), atol=tolerance, rtol=0)


class Point(LightningModule):
    """One trained vector `w`, beside a frozen one and buffers like BatchNorm's. Its loss is flat."""

    def __init__(self, start):
        super().__init__()
        self.w = nn.Parameter(vector(start).clone())
        self.frozen = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.register_buffer("variance", torch.ones(1))
        self.register_buffer("counter", torch.tensor(0))

    def training_step(self, batch, batch_idx):
        return (0 * self.w).sum()

    def configure_optimizers(self):
        return torch.optim.SGD([self.w], lr=0.0)


class Script(ClientRule):
    """Ends a visit with `play(round, client)`: values by tensor name, or the "delta" of `w`."""

    def __init__(self, play):
        self.play = play

    @torch.no_grad()
    def on_send(self, model, visit):
        for name, value in self.play(visit.round, visit.client).items():
            if name == "delta":
                model.w.add_(vector(value))
            else:
                getattr(model, name).copy_(vector(value))


class Cohorts(Sampler):
    """The listed clients in each round, weighted by size."""

    def __init__(self, cohorts):
        self.cohorts = cohorts

    def sample(self, round):
        cohort, sizes = self.cohorts[round.number - 1], round.run.plan.sizes
        return {client: sizes[client] / sum(sizes[other] for other in cohort) for client in cohort}


class Watch(Callback):
    """Keeps each round's accepted updates, the server's weights and what `look(round)` gives."""

    def __init__(self, look=lambda round: None):
        self.look = look
        self.updates, self.weights, self.seen = [], [], []

    def on_round_start(self, round):
        self.updates.append({})

    def on_update(self, update, round):
        self.updates[-1][update.client] = update

    def on_round_end(self, round):
        if round.number:
            self.weights.append(round.weights)
            self.seen.append(self.look(round))


class Lose(Callback):
    """The updates of these clients never arrive."""

    def __init__(self, clients):
        self.clients = clients

    def transform_updates(self, updates, round):
        return (update for update in updates if update.client not in self.clients)


class Tolerate(Callback):
    expects_faults = True


def scripted(play, sizes, start, rounds=1, **options):
    """Run clients of the given sizes, or so many of equal size, from `w = start`."""
    sizes = [2] * sizes if isinstance(sizes, int) else sizes
    data = [TensorDataset(torch.zeros(size)) for size in sizes]
    local = LocalTraining(steps=1, batch_size=2, loop="lean")
    federation = Federation(Point(start), data, rules=[Script(play)], local=local, progress=False, **options)
    return federation.fit(rounds=rounds)


def sending(deltas, sizes=None, **options):
    """Run clients that send their row of `deltas` in every round, from zero."""
    start = [0.0] * len(deltas[0])
    return scripted(lambda _, client: {"delta": deltas[client]}, sizes or len(deltas), start, **options)


def last(result, key):
    return result.metrics[key].iloc[-1]
