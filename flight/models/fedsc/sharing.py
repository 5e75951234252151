"""How FedSC's clients learn of each other's embeddings."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flight.core import Callback, ClientRule, Plan, Round, Run, Visit
from flight.core.batches import batches_of, transferred
from flight.core.finite import is_finite
from flight.errors import SetupError, check_positive
from flight.models.embeddings import matrices
from flight.models.losses import clip_rows

MATRIX = "fedsc_matrix"  # in the store a client's own, and as a message the others' mean
ALPHA_FALL = 0.8  # over the whole run, from 1


def fedsc_correlation(z1: Tensor, z2: Tensor, mu: float = 4.0) -> Tensor:
    """Return the matrix that a FedSC client shares, which is the mean outer product of its embeddings.

    It has the shape (width, width), covers the rows of both views, and is not centred.

    Args:
        z1: The embeddings of the first view of each image, of shape (batch, width).
        z2: The embeddings of the second view, in the same shape and order.
        mu: The largest squared length of a row. Longer ones are shortened first.
    """
    check_positive("mu", mu)
    with torch.autocast(z1.device.type, enabled=False):
        rows = clip_rows(torch.cat(matrices("fedsc_correlation", "BD BD", z1, z2)), mu)
        return rows.T @ rows / len(rows)


class FedSCServer(Callback):
    """Keeps each client's latest matrix, however stale, and sends a client the others' mean, weighted by size."""

    keeps_privacy = False

    def __init__(self, width: int) -> None:
        self.width, self._rule = width, FedSCClient()

    def rules(self) -> Sequence[ClientRule]:
        return (self._rule,)

    def setup(self, run: Run) -> None:
        plan = run.plan
        if plan.aggregator.per_client:
            raise SetupError(
                f"{type(plan.aggregator).__name__} has no global model, so FedSC's matrices would not fit each "
                "other. Use another aggregator, or model.share=false."
            )
        if plan.rounds > plan.schedule_rounds and plan.clients > 1:
            raise SetupError(
                f"FedSC's alpha falls over {plan.schedule_rounds} rounds, so this run cannot go on to "
                f"rounds={plan.rounds}. Start one with a larger local.schedule_rounds."
            )

    def state_bytes(self, plan: Plan) -> int:
        return 4 * self.width**2

    def on_round_start(self, round: Round) -> None:
        store, sizes = round.run.store, round.run.plan.sizes
        if len(sizes) == 1:
            return
        asked = range(len(sizes)) if round.number == 1 else round.present
        for client, matrix in round.query_before_visit(self._rule, asked):
            if is_finite(matrix):  # or one client's fault would reach all the others
                store.put(client, MATRIX, matrix)
        total, examples = torch.zeros(self.width, self.width, dtype=torch.float64), 0
        for client, size in enumerate(sizes):
            if (matrix := store.get(client, MATRIX)) is not None:
                total, examples = total.add_(matrix, alpha=size), examples + size
        for client in round.present:
            own, size = store.get(client, MATRIX), sizes[client]
            rest, count = (total, examples) if own is None else (total.sub(own, alpha=size), examples - size)
            if count:
                round.send(client, MATRIX, (rest / count).float())
        round.log("fedsc/alpha", _alpha(round.number - 1, round.run.plan.schedule_rounds))


class FedSCClient(ClientRule):
    """Answers with the client's matrix, and hands the module the others' and this round's α."""

    fastest_loop = "graph"

    def on_query(self, model: Any, visit: Visit) -> Tensor:
        total, rows = torch.zeros(model.out, model.out, device=visit.device), torch.arange(len(visit.data))
        for _ in range(model.passes):
            for batch, size in batches_of(visit.data, rows, visit.local.batch_size):
                z1, z2 = map(model.encoder, model.views(transferred(model, batch, visit.device)))
                total.add_(fedsc_correlation(z1, z2, model.mu), alpha=size / (model.passes * len(rows)))
        noise = visit.rng("fedsc noise").normal(0, model.noise, total.shape)
        return total + torch.from_numpy(noise).to(total)

    def on_receive(self, model: Any, visit: Visit) -> None:
        if (others := visit.messages.get(MATRIX)) is not None:
            model.others = visit.buffer("fedsc/others", like=others).copy_(others)
            model.alpha = visit.buffer("fedsc/alpha", like=others[0, 0]).fill_(_alpha(*visit.schedule))
        visit.vary(others is None)


def _alpha(done: int, length: int) -> float:
    return 1 - ALPHA_FALL * done / length
