"""Federated learning with dynamic regularisation (Acar et al., 2021)."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from flight.aggregators.latest import LatestModels
from flight.aggregators.mean import RunningMean
from flight.core import Aggregator, ClientRule, Plan, Round, Run, Update, Visit, Weights
from flight.core.proximal import Pull
from flight.errors import SetupError, check_choice, check_flag, check_positive

EVAL_MODELS = ("round_mean", "all_mean", "server")
DRIFT = "feddyn_drift"  # in a client's state: the sum of its accepted deltas


class FedDyn(Aggregator):
    """Dynamic regularisation (Acar et al., 2021), which corrects the drift of clients whose data differ.

    Each client adds a penalty that remembers its earlier deltas, so that the clients' common fixed point is the
    optimum of their joint loss. With P the clients whose updates were accepted, out of N in all, the server sets h ←
    h − (alpha / N) Σ_P Δ. The next weights are the plain mean over P, minus h / alpha. The sampler's weights are not
    used. Buffers and frozen parameters get no correction.

    Args:
        alpha: The strength of the clients' penalty.
        size_weighted: Whether to minimise the mean of the clients' losses weighted by size, instead of the plain
            mean.
        eval_model: Which model is scored and saved. "round_mean" is the mean over P without the correction,
            "all_mean" is the mean of every client's latest model, and "server" is the one that clients are sent.
    """

    needs_whole_deltas = True

    def __init__(
        self, alpha: float = 0.01, size_weighted: bool = False, eval_model: str = "round_mean"
    ) -> None:
        check_positive("aggregator.alpha", alpha)
        check_choice("aggregator.eval_model", eval_model, EVAL_MODELS)
        check_flag("aggregator.size_weighted", size_weighted)
        self.alpha = alpha
        self.size_weighted = size_weighted
        self.eval_model = eval_model

    def rules(self) -> Sequence[ClientRule]:
        return (FedDynClient(self.alpha, self.size_weighted),)

    def setup(self, run: Run) -> None:
        self.h = torch.zeros_like(run.weights.flat)
        self._evaluated: Weights | None = None  # None stands for the server's weights
        self._latest = LatestModels(run) if self.eval_model == "all_mean" else None

    def state_bytes(self, plan: Plan) -> int:
        return plan.initial.nbytes if self.eval_model == "all_mean" else 0

    def aggregate(self, updates: Iterator[Update], round: Round) -> Weights | None:
        sent, mean = round.weights, RunningMean()
        for update in updates:
            mean.add(update, 1.0)
            if self._latest is not None:
                self._latest.replace(update.client, sent.step(update.delta, update.buffers))
        if not mean.count:
            return None
        self.h = self.h.sub(mean.sum, alpha=self.alpha / round.run.plan.clients)
        round_mean = sent.step(mean.delta(), mean.buffers())
        if self.eval_model != "server":
            self._evaluated = round_mean if self._latest is None else self._latest.mean(round_mean)
        return round_mean.step(self.h / -self.alpha)

    def evaluated_weights(self, client: int | None, run: Run) -> Weights:
        return run.weights if self._evaluated is None else self._evaluated

    def on_evaluate(self, round: Round) -> None:
        round.log("feddyn/eval_model", self.eval_model)

    def state_dict(self) -> dict[str, Any]:
        sums = None if self._latest is None else self._latest.sums
        return {"h": self.h, "evaluated": self._evaluated, "latest_sums": sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.h, self._evaluated = state["h"], state["evaluated"]
        if self._latest is not None:
            self._latest.sums = state["latest_sums"]


class FedDynClient(ClientRule):
    """Adds alpha ⟨s, θ − θ_sent⟩ + (alpha / 2) ‖θ − θ_sent‖² to the loss, where s is the client's drift.

    Clipping covers the whole penalty; the authors' code leaves its alpha · θ term outside.
    """

    fastest_loop = "graph"
    elementwise = True

    def __init__(self, alpha: float, size_weighted: bool) -> None:
        self.alpha = alpha
        self.size_weighted = size_weighted

    def setup(self, plan: Plan) -> None:
        self._mean_size = sum(plan.sizes) / plan.clients

    def state_bytes(self, plan: Plan) -> int:
        return plan.initial.flat.nbytes

    def on_receive(self, model: nn.Module, visit: Visit) -> None:
        alpha = self.alpha * (self._mean_size / len(visit.data)) if self.size_weighted else self.alpha
        if DRIFT not in visit.state:
            visit.state[DRIFT] = torch.zeros_like(visit.weights.flat)
        # The two terms together are a pull towards θ_sent − s.
        visit.scratch["feddyn"] = Pull("feddyn", alpha, visit.weights.flat - visit.state[DRIFT], model, visit)

    def adjust_gradients(self, model: nn.Module, visit: Visit) -> None:
        visit.scratch["feddyn"].add_to_gradients(model, visit)

    def on_send(self, model: nn.Module, visit: Visit) -> None:
        pull, drift, delta = visit.scratch["feddyn"], visit.state[DRIFT], visit.delta(model)
        if unreached := visit.weights.parameters.keys() - visit.stepped_names(model):
            for name, moved in visit.weights.unflatten(delta).items():
                # With no penalty to hold it, the server's correction would push it further in every round.
                if name in unreached and moved.any():
                    raise SetupError(
                        f"{name} changes without an optimiser, so FedDyn cannot correct it. "
                        "Call requires_grad_(False) on it, and it will be averaged."
                    )
        visit.log("train/penalty", pull.strength * (drift.dot(delta) + delta.dot(delta) / 2))
        visit.state[DRIFT] = delta.add_(drift)
