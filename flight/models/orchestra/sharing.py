"""How Orchestra's centroids travel: a few from each client, and the server's back."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flight.core import Callback, ClientRule, Round, Run, Update, Visit
from flight.core.batches import batches_of, transferred
from flight.core.finite import is_finite
from flight.errors import SetupError
from flight.models.orchestra.clustering import local_centroids, orchestra_centroids

CENTROIDS = "orchestra_centroids"  # the server's as a message, and a client's as its reply


class OrchestraServer(Callback):
    """Starts each round by clustering the centroids that the last one brought, on the CPU."""

    keeps_privacy = False

    def __init__(self) -> None:
        self._rule = OrchestraClient()

    def rules(self) -> Sequence[ClientRule]:
        return (self._rule,)

    def setup(self, run: Run) -> None:
        plan = run.plan
        model: Any = plan.model
        if plan.aggregator.per_client or plan.aggregator.asynchronous:
            raise SetupError(
                f"Orchestra clusters what a round's clients make of one global model, and "
                f"{type(plan.aggregator).__name__} has no such rounds. Use another aggregator, such as fedavg."
            )
        if plan.frozen:
            raise SetupError("Orchestra sends its target encoder, which is frozen. Leave send_frozen unset.")
        if (points := plan.clients_per_round * model.local_clusters) < model.clusters:
            warnings.warn(
                f"A round brings Orchestra's server {points} points for its {model.clusters} centroids. "
                "Lower model.clusters, or raise model.local_clusters or clients_per_round.",
                stacklevel=2,
            )
        self.centroids: Tensor | None = None
        self.points: list[Tensor] = []

    def on_round_start(self, round: Round) -> None:
        model: Any = round.run.plan.model
        if self.centroids is None:
            if not round.present:
                return
            draws = round.rng("orchestra centroids").uniform(-1, 1, (model.clusters, model.out))
            self.centroids = torch.from_numpy(draws / math.sqrt(model.out)).float()
            answers = round.query_before_visit(self._rule, round.present)
            self.points = [own for _, own in answers if is_finite(own)]
        if points := [own.cpu() for own in self.points if len(own)]:
            self.centroids = orchestra_centroids(
                torch.cat(points), self.centroids.cpu(), model.temperature, model.cluster_steps
            )
        self.points = []
        for client in round.cohort:
            round.send(client, CENTROIDS, self.centroids)

    def on_update(self, update: Update, round: Round) -> None:
        self.points.append(update.replies[CENTROIDS])

    def state_dict(self) -> dict[str, Any]:
        return {"centroids": self.centroids, "points": list(self.points)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.centroids, self.points = state["centroids"], list(state["points"])


class OrchestraClient(ClientRule):
    """Lends the module the server's centroids and an empty memory, and sends that memory's centroids alone."""

    fastest_loop = "graph"

    def on_query(self, model: Any, visit: Visit) -> Tensor:
        """The untrained target fills the memory, in training mode. A query keeps none of its statistics."""
        model.remembered, length = _empty_memory(model, visit), visit.local.batch_size
        model.target.train()
        rows = visit.rng("orchestra memory").permutation(len(visit.data))
        needed = torch.from_numpy(rows[: math.ceil(model.memory / length) * length])
        for batch, size in batches_of(visit.data, needed, length):
            if size > 1:  # which BatchNorm needs
                model.remember(*model.views(transferred(model, batch, visit.device), 1))
        return _summary(model, visit, "orchestra first clusters")

    def on_receive(self, model: Any, visit: Visit) -> None:
        centroids = visit.messages[CENTROIDS]
        model.centroids = visit.buffer("orchestra/centroids", like=centroids).copy_(centroids)
        model.remembered = visit.buffer("orchestra/memory", like=_empty_memory(model, visit))

    def on_send(self, model: Any, visit: Visit) -> None:
        visit.reply(CENTROIDS, _summary(model, visit, "orchestra clusters"))


def _empty_memory(model: Any, visit: Visit) -> Tensor:
    return torch.zeros(model.memory, model.out, device=visit.device)


def _summary(model: Any, visit: Visit, purpose: str) -> Tensor:
    memory = model.remembered.cpu()
    return local_centroids(memory[memory.any(dim=1)], model.local_clusters, visit.rng(purpose))
