"""Clustered sampling (Fraboni, Vidal, Kameni and Lorenzi, 2021)."""

from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor

from flight.core import Plan, Round, Run, Sampler, Update
from flight.core.columns import Rows
from flight.errors import SetupError, check_choice
from flight.samplers import condensed
from flight.samplers.dissimilarity import DISTANCES, informative, refresh
from flight.samplers.draws import (
    LINKAGE_INPUTS,
    Draws,
    Sizes,
    checked_sizes,
    draws_by_distance,
    draws_by_size,
    probabilities,
)

_PART = "latest_delta"
MOST_CLIENTS = (
    12_000  # by similarity, which keeps 8 bytes for each pair of clients and copies them to save them
)


def clustered_by_size(sizes: Sizes, m: int) -> Tensor:
    """Return the distributions of clustered sampling by size, which is Algorithm 1 of Fraboni et al. (2021).

    Args:
        sizes: The number of examples that each client has.
        m: The number of draws in a round.

    Returns:
        A float64 matrix of shape (m, clients), with the chance that each draw picks each client.
    """
    sizes = checked_sizes(sizes, m)
    return probabilities(draws_by_size(sizes, m), len(sizes))


def clustered_by_similarity(
    sizes: Sizes, m: int, updates: Rows, distance: str = "angle", *, linkage_input: str = "distances"
) -> Tensor:
    """Return the distributions of clustered sampling by similarity, which is Algorithm 2 of Fraboni et al. (2021).

    Args:
        sizes: The number of examples that each client has.
        m: The number of draws in a round.
        updates: Each client's latest delta, of shape (clients, parameters). A row that is zero or not finite marks a
            client without history. If all are such, the result is that of `clustered_by_size`.
        distance: How two updates are compared: by their "angle", or by the "l2" or "l1" norm of their difference.
        linkage_input: What Ward's tree of the clients is built on: the "distances" themselves or, as in the authors'
            code, the Euclidean distances between the "rows" of their matrix.

    Returns:
        A float64 matrix of shape (m, clients), with the chance that each draw picks each client.
    """
    sizes = checked_sizes(sizes, m)
    check_choice("distance", distance, DISTANCES)
    check_choice("linkage_input", linkage_input, LINKAGE_INPUTS)
    if len(updates) != len(sizes) or len({row.shape for row in updates}) != 1 or updates[0].ndim != 1:
        raise SetupError(f"Give updates of shape ({len(sizes)}, parameters): one row for each size.")
    _check_pairs(len(sizes))
    known = [client for client, update in enumerate(updates) if informative(update)]
    if not known:
        return clustered_by_size(sizes, m)
    distances = condensed.zeros(len(sizes))
    refresh(distances, known, known, updates.__getitem__, distance)
    return probabilities(draws_by_distance(sizes, m, distances, linkage_input), len(sizes))


class ClusteredBySize(Sampler):
    """Clustered sampling (Fraboni et al., 2021), in which each of a round's draws picks from its own set of clients.

    The sets are filled with clients in order of size. The aggregate is unbiased, and no client's weight varies more
    than under `Multinomial`. Every draw has the same weight. A client that is drawn twice trains once and counts
    twice, whereas the authors train it twice.
    """

    def setup(self, run: Run) -> None:
        self._by_size = _Urns(_first_draws(run.plan))

    def sample(self, round: Round) -> dict[int, float]:
        return self._by_size.draw(round)


class ClusteredBySimilarity(Sampler):
    """Clustered sampling in which clients whose latest updates are alike share a draw, so that a round is varied.

    The server stores one update for each client. Until it has any, the draws are those of `ClusteredBySize`. It also
    keeps a distance for each pair of clients, so more than 12,000 clients are refused.

    Args:
        distance: How two updates are compared: by their "angle", or by the "l2" or "l1" norm of their difference.
        linkage_input: What Ward's tree of the clients is built on: the "distances" themselves or, as in the authors'
            code, the Euclidean distances between the "rows" of their matrix.
    """

    def __init__(self, distance: str = "angle", linkage_input: str = "distances") -> None:
        check_choice("sampler.distance", distance, DISTANCES)
        check_choice("sampler.linkage_input", linkage_input, LINKAGE_INPUTS)
        self.distance = distance
        self.linkage_input = linkage_input

    def setup(self, run: Run) -> None:
        if run.plan.aggregator.per_client:
            raise SetupError(
                "sampler=clustered_similarity compares updates to one global model, and "
                f"{type(run.plan.aggregator).__name__} has none. Choose another sampler or aggregator."
            )
        _check_pairs(run.plan.clients)
        self._by_size, self._clients = _Urns(_first_draws(run.plan)), run.plan.clients
        self._distances = condensed.zeros(self._clients)
        self._known: set[int] = set()
        self._changed: set[int] = set()

    def state_bytes(self, plan: Plan) -> int:
        return plan.initial.flat.nbytes

    def sample(self, round: Round) -> dict[int, float]:
        plan, store = round.run.plan, round.run.store
        changed, known = sorted(self._changed), sorted(self._known)
        refresh(self._distances, changed, known, lambda client: store.get(client, _PART), self.distance)
        self._changed.clear()
        if not known:
            return self._by_size.draw(round)
        draws = draws_by_distance(plan.sizes, plan.clients_per_round, self._distances, self.linkage_input)
        return _Urns(draws).draw(round)

    def on_update(self, update: Update, round: Round) -> None:
        self._changed.add(update.client)
        if informative(update.delta):
            self._known.add(update.client)
            round.run.store.put(update.client, _PART, update.delta)
        else:
            self._known.discard(update.client)

    def state_dict(self) -> dict[str, Any]:
        # The distances are saved because computing them again, in other tiles, could round differently.
        distances = self._distances if self._known else None  # without any history, all are zero
        return {"distances": distances, "known": sorted(self._known), "changed": sorted(self._changed)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._distances = condensed.zeros(self._clients) if state["distances"] is None else state["distances"]
        self._known, self._changed = set(state["known"]), set(state["changed"])


def _check_pairs(clients: int) -> None:
    if clients > MOST_CLIENTS:
        raise SetupError(
            f"sampler=clustered_similarity serves up to {MOST_CLIENTS:,} clients, and there are {clients:,}: "
            f"one copy of the distances between all pairs would take {4 * clients**2 / 1e9:.1f} GB. "
            "Use sampler=clustered_size, or fewer clients."
        )


def _first_draws(plan: Plan) -> Draws:
    """The draws by size, unless they can never give the aggregator as many clients as it needs."""
    draws = draws_by_size(plan.sizes, plan.clients_per_round)
    certain = [client for draw in draws if len(draw) == 1 for client in draw]
    most = len(draws) - len(certain) + len(set(certain))
    if most < (needed := plan.aggregator.fewest_clients):
        raise SetupError(
            f"{type(plan.aggregator).__name__} needs {needed} distinct clients in a round, but large clients "
            f"fill so many of the {len(draws)} clustered draws that there are at most {most}. "
            "Raise clients_per_round, or use sampler=uniform."
        )
    return draws


class _Urns:
    """Draws that are laid out once, so that drawing from them need not go over all clients."""

    def __init__(self, draws: Draws) -> None:
        self._urns = [(list(draw), np.cumsum(list(draw.values()))) for draw in draws]
        self._total = total = sum(draws[0].values())
        self._spread = sum(mass * (total - mass) for draw in draws for mass in draw.values())

    def draw(self, round: Round) -> dict[int, float]:
        m = len(self._urns)
        round.log("sampling/weight_variance", self._spread / (m * self._total) ** 2)
        points = round.rng("sample").integers(self._total, size=m)
        drawn = [
            clients[np.searchsorted(masses, point, side="right")]
            for (clients, masses), point in zip(self._urns, points, strict=True)
        ]
        return {client: count / m for client, count in Counter(drawn).items()}
