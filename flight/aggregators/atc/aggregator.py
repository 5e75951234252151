"""The server's half of Assign-Then-Contrast."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flight.aggregators.atc import needs
from flight.aggregators.atc.circles import circles_of, cluster, cosine_distances, rank
from flight.aggregators.atc.contrast import partners
from flight.aggregators.atc.mixing import circle_sizes, mix_buffers, mix_in_place, shares
from flight.aggregators.atc.picture import mixing_picture
from flight.aggregators.atc.probe import blend, complete
from flight.aggregators.atc.rule import ORDERS, TARGETS, ATCRule
from flight.core import Aggregator, ClientRule, LocalTraining, Plan, Round, Run, Update, Weights
from flight.core.contracts import traits
from flight.core.store import OWN
from flight.core.visit import OPTIMIZER, PRIVATE
from flight.errors import SetupError, check_choice, check_count, check_positive, check_range

WEIGHTS = "atc_weights"  # the part of the store that holds the server's copy of a client's shared weights
PROBE = "atc_probe"  # stored once, under client 0, since a state_dict is written again every round

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class ATC(Aggregator):
    """Assign-Then-Contrast (Dong et al., 2022), in which clients with different tasks each keep a model of their own.

    In the first stage, Assign, all clients train on a label-free objective that the server names, and updates are
    mixed within clusters. In the second, Contrast, each client trains on its own task and receives the updates of its
    circle, which is the clients nearest to it. A contrastive loss also draws its representation of a common probe set
    towards its circle's, the positives, and away from the other clients', the negatives. The manual's page on ATC
    says what a model must offer.

    Args:
        assign_rounds: The number of rounds of Assign, after which the rest are Contrast. By default it is half of the
            rounds with which the run first starts.
        objectives: The names of the objectives to assign. By default they are all that the model names.
        objective_order: "random" draws an objective in each round after the first, and "cycle" takes them in turn.
        groups: The number of clusters in Assign.
        assign_steps: The optimiser steps of a visit during Assign. By default a visit has its usual budget.
        assign_batch_size: The batch size during Assign. By default it is the usual one.
        assign_accumulate: The batches for each optimiser step during Assign. By default it is the usual number.
        top_k: The size of a circle in Contrast, the client included, as one number or one for each client. By default
            it is everybody, which leaves no negatives and so no contrastive loss.
        inside_weight: The factor on updates from a client's own cluster or circle.
        outside_weight: The factor on all other updates.
        weight_by: What else an update counts by: the "examples" processed in the round, the "size" of the client's
            data, or the weight from the "sampler".
        contrast_weight: The weight of the contrastive loss. With 0 no probe set is made, and clients report nothing.
        temperature: The temperature that divides the similarities in the contrastive loss.
        contrast_cap: The largest number of positives that a client is compared with, and also of negatives.
        probe: Public inputs for the model's `represent`, of shape (items, ...). By default the probe set is
            synthetic, which means that it is blended from the clients' inputs.
        probe_size: The number of items in the synthetic set, or the smallest client's size if that is less.
        probe_batch_size: The number of items that are drawn for each step's contrastive loss.
        primary_share: The share of a synthetic item that comes from one client. The rest comes from the others.
    """

    _: KW_ONLY
    assign_rounds: int | None = None
    objectives: Sequence[str] | None = None
    objective_order: str = "random"
    groups: int = 1
    assign_steps: int | None = None
    assign_batch_size: int | None = None
    assign_accumulate: int | None = None
    top_k: int | Sequence[int] | None = None
    inside_weight: float = 1.0
    outside_weight: float = 0.0
    weight_by: str = "examples"
    contrast_weight: float = 1.0
    temperature: float = 1.0
    contrast_cap: int = 100
    probe: Tensor | None = None
    probe_size: int = 256
    probe_batch_size: int = 32
    primary_share: float = 0.5

    per_client = True

    def __post_init__(self) -> None:
        least = {"groups": 1, "contrast_cap": 1, "probe_size": 2, "probe_batch_size": 2}
        optional = {"assign_rounds": 0, "assign_steps": 1, "assign_batch_size": 1, "assign_accumulate": 1}
        for name, low in (least | optional).items():
            if name in least or getattr(self, name) is not None:
                check_count(f"aggregator.{name}", getattr(self, name), low)
        check_choice("aggregator.objective_order", self.objective_order, ("random", "cycle"))
        check_choice("aggregator.weight_by", self.weight_by, ("examples", "size", "sampler"))
        check_positive("aggregator.inside_weight", self.inside_weight)
        check_range("aggregator.outside_weight", self.outside_weight, 0)
        check_range("aggregator.contrast_weight", self.contrast_weight, 0)
        check_positive("aggregator.temperature", self.temperature)
        check_range("aggregator.primary_share", self.primary_share, 0, 1)
        if self.objectives is not None and not (
            isinstance(self.objectives, list | tuple) and self.objectives
        ):
            raise SetupError(f"aggregator.objectives={self.objectives!r}: give a list of one name or more.")
        if self.probe is not None and not (isinstance(self.probe, Tensor) and self.probe.shape[:1] > (1,)):
            raise SetupError(
                "ATC's probe must be a tensor of two items or more, or None for the synthetic set."
            )
        self._rule = ATCRule(self.contrast_weight, self.temperature, self.probe_batch_size)

    def rules(self) -> Sequence[ClientRule]:
        return (self._rule,)

    def setup(self, run: Run) -> None:
        plan = run.plan
        self._assign_rounds = plan.schedule_rounds // 2 if self.assign_rounds is None else self.assign_rounds
        self._top_k = circle_sizes("aggregator.top_k", self.top_k, plan.clients)
        self._contrasts = self.contrast_weight > 0 and any(
            1 < k < plan.clients_per_round for k in self._top_k
        )
        self._objectives: list[str] = []
        self._start = run.weights
        if self._assign_rounds:
            self._objectives = list(self.objectives or needs.offered_objectives(plan.model))
            self._start = needs.assign_weights(plan).to(run.device)
            needs.check_batch_size(plan.model, self.assign_batch_size)
        needs.check_clients(plan, self._start, self._objectives, self._check_contrast(plan))
        if self.groups > 1 or min(plan.clients_per_round, *self._top_k) < plan.clients:
            needs.warn_of_statistics(plan)
        self._handed_over = self._warned_of_sizes = False
        self._rankings: dict[int, list[int]] = {}
        self._probe: list[Tensor] | None = None

    def _check_contrast(self, plan: Plan) -> list[type]:
        """Refuse a Contrast stage that cannot run, and name the abilities that it needs of a model."""
        if plan.rounds <= self._assign_rounds:
            return []
        if plan.local.schedule_ends and plan.schedule_rounds <= self._assign_rounds:
            raise SetupError(
                f"The schedule's {plan.schedule_rounds} rounds end within Assign's {self._assign_rounds}. "
                f"Set local.schedule_rounds to cover both stages, such as {plan.rounds}."
            )
        if not self._contrasts:
            if self.contrast_weight:
                logger.warning(
                    "ATC runs without its contrastive loss, which needs aggregator.top_k above 1 and below "
                    f"the {plan.clients_per_round} clients of a round. To mean that, set contrast_weight=0."
                )
            return []
        if self.probe is None and min(plan.sizes) < 2:
            raise SetupError(
                f"Client {int(np.argmin(plan.sizes))} has one example, and the synthetic set needs two. "
                "Give it more, or set aggregator.contrast_weight=0."
            )
        if self.probe is None:
            return [needs.Represents, needs.GivesProbeInputs]
        needs.check_public_probe(plan.model)
        return [needs.Represents]

    def state_bytes(self, plan: Plan) -> int:
        return plan.initial.nbytes

    def weights_for(self, client: int, run: Run) -> Weights:
        if (stored := run.store.get(client, WEIGHTS)) is not None:
            return stored.to(run.device)
        return self._start  # a client that has not trained yet; the hand-over stores every one

    def on_round_start(self, round: Round) -> None:
        self._check_draws(round)
        if round.number <= self._assign_rounds:
            self._assign(round)
        else:
            self._contrast(round)

    def _check_draws(self, round: Round) -> None:
        """Point out a sampler that draws by size, if sizes are about to count a second time."""
        plan = round.run.plan
        steps = (self.assign_steps if round.number <= self._assign_rounds else None) or plan.local.steps
        by_size = self.weight_by == "size" or (self.weight_by == "examples" and not steps)
        per_example = [weight / plan.sizes[client] for client, weight in round.cohort.items()]
        uneven = per_example and not math.isclose(min(per_example), max(per_example))
        if by_size and uneven and not self._warned_of_sizes:
            self._warned_of_sizes = True
            logger.warning(
                f"With aggregator.weight_by={self.weight_by}, ATC weights updates by size and ignores the "
                "sampler's weights. Under a sampler that draws by size, that counts size twice and a repeat "
                "draw once. Set aggregator.weight_by=sampler."
            )

    def local_training(self, round: Round) -> LocalTraining:
        local = round.run.plan.local
        return replace(local, **self._assign_budget()) if round.number <= self._assign_rounds else local

    def _assign_budget(self) -> dict[str, Any]:
        given = {"batch_size": self.assign_batch_size, "accumulate": self.assign_accumulate}
        budget = {name: value for name, value in given.items() if value is not None}
        return budget if self.assign_steps is None else {**budget, "steps": self.assign_steps, "epochs": None}

    def _assign(self, round: Round) -> None:
        turn = round.number - 1
        if turn and self.objective_order == "random":
            turn = int(round.rng("atc objective").integers(len(self._objectives)))
        objective = self._objectives[turn % len(self._objectives)]
        budget, schedule = self._assign_budget(), (round.number - 1, self._assign_rounds)
        for client in round.cohort:
            round.send(client, ORDERS, {"objective": objective, "budget": budget, "schedule": schedule})
        round.log("atc/stage", "assign")
        round.log("atc/objective", objective)

    def _contrast(self, round: Round) -> None:
        if not self._handed_over:
            if self._contrasts and self.probe is None:
                self._synthesise(round)
            if self._assign_rounds:
                self._hand_over(round.run)
            self._handed_over = True
        done, length = round.number - 1, round.run.plan.schedule_rounds
        schedule = (done - self._assign_rounds, max(1, length - self._assign_rounds))
        for client in round.cohort:
            round.send(client, ORDERS, {"objective": None, "budget": {}, "schedule": schedule})
        if self._contrasts:
            self._exchange(round)
        round.log("atc/stage", "contrast")
        round.log("atc/objective", "task")

    def _synthesise(self, round: Round) -> None:
        plan = round.run.plan
        items = min(self.probe_size, *plan.sizes)
        primary = torch.from_numpy(round.rng("atc primary").integers(plan.clients, size=items))
        answers = round.query(self._rule, range(plan.clients), {"inputs": items})
        blended = blend((answer for _, answer in answers), primary, plan.clients, self.primary_share)
        round.run.store.put(0, PROBE, complete(blended, round.run))

    def _hand_over(self, run: Run) -> None:
        """Each client keeps what only Assign shared, and starts Contrast with a fresh optimiser."""
        for client in range(run.plan.clients):
            weights = self.weights_for(client, run)
            state = {key: value for key, value in (run.store.get(client) or {}).items() if key != OPTIMIZER}
            if kept := {name: value for name, value in weights.items() if name not in run.weights}:
                state[PRIVATE] = {**state.get(PRIVATE, {}), **kept}
            run.store.put(client, OWN, state)
            run.store.put(client, WEIGHTS, weights.select(run.weights.keys()))

    def _exchange(self, round: Round) -> None:
        """Have the cohort report on the probe set, and send each client what its loss compares with."""
        present = set(round.present)
        chosen = {
            client: partners(self._rankings[client], self._top_k[client], self.contrast_cap, present)
            for client in round.present
            if client in self._rankings
        }
        wanted = {other for near, far in chosen.values() if near and far for other in near + far}
        if self._probe is None:
            self._probe = round.run.store.get(0, PROBE) if self.probe is None else [self.probe]
        reports = dict(round.query(self._rule, sorted(wanted), {"probe": self._probe})) if wanted else {}
        for client, (near, far) in chosen.items():
            if near and far:
                positive = torch.stack([reports[other] for other in near]).mean(dim=0)
                negatives = [reports[other] for other in far]
                round.send(
                    client, TARGETS, {"probe": self._probe, "positive": positive, "negatives": negatives}
                )
            elif near:
                round.send(client, TARGETS, {})

    def aggregate(self, updates: Iterator[Update], round: Round) -> None:
        clients, sizes, buffers = [], [], []
        deltas = torch.empty(0)
        for row, update in enumerate(updates):
            if row == 0:
                deltas = update.delta.new_empty(len(round.cohort), len(update.delta))
            deltas[row] = update.delta
            masses = {"examples": update.examples, "size": update.size, "sampler": update.weight}
            clients.append(update.client)
            sizes.append(masses[self.weight_by])
            buffers.append(update.buffers)
        if not clients:
            return
        deltas = deltas[: len(clients)]
        circles = self._circles(cosine_distances(deltas), clients, round)
        matrix = shares(circles, sizes, self.inside_weight, self.outside_weight)
        mix_in_place(deltas, matrix)
        for client, delta, values in zip(clients, deltas, mix_buffers(buffers, matrix), strict=True):
            round.run.store.put(client, WEIGHTS, self.weights_for(client, round.run).step(delta, values))
        round.log("atc/clients", clients)
        round.log("atc/mixing", matrix)
        if round.run.folder is not None:
            stage = "Assign" if round.number <= self._assign_rounds else "Contrast"
            round.log_picture("atc/mixing", mixing_picture(matrix, clients, f"{stage}, round {round.number}"))

    def _circles(self, distances: np.ndarray, clients: list[int], round: Round) -> list[list[int]]:
        """Each participant's circle, as rows of `distances`. What is logged and kept holds ids instead."""
        if round.number <= self._assign_rounds:
            groups = cluster(distances, self.groups)
            round.log("atc/groups", [[clients[row] for row in group] for group in groups])
            return circles_of(groups)
        rankings = dict(zip(clients, rank(distances), strict=True))
        self._rankings |= {client: [clients[row] for row in rows] for client, rows in rankings.items()}
        round.log("atc/rankings", [self._rankings[client] for client in clients])
        return [rows[: self._top_k[client]] for client, rows in rankings.items()]

    def on_fit_end(self, run: Run) -> None:
        played = len(run.rows) - 1
        has_task = traits(run.plan.model).uses_labels
        if run.status == "finished" and played <= self._assign_rounds and self._assign_rounds and has_task:
            logger.warning(
                f"The run ended in round {played} of Assign's {self._assign_rounds}, so no client has trained on "
                "its task and the scores are those of untrained heads. To reach Contrast, raise "
                f"{'early_stopping.patience' if run.stop_reason else 'rounds'} or lower aggregator.assign_rounds."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"handed_over": self._handed_over, "rankings": dict(self._rankings)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._handed_over, self._rankings = state["handed_over"], dict(state["rankings"])
