"""Buffered asynchronous aggregation (Nguyen et al., 2022)."""

from collections.abc import Collection, Iterator
from typing import Any

from flight.aggregators.checks import check_trained_encoder
from flight.aggregators.mean import RunningMean
from flight.core import Aggregator, Plan, Round, Run, Update, Weights
from flight.core.clock import Clock, visit_steps
from flight.errors import SetupError, check_count, check_positive, check_range

_PART = "fedbuff_update"


class FedBuff(Aggregator):
    """Asynchronous aggregation (Nguyen et al., 2022), in which the server steps once enough updates have arrived.

    `clients_per_round` clients are at work at a time, and a round is one step of the server. It adds (lr / buffer) Σ
    (1 + τ)^−exponent Δ, where an update's staleness τ counts the server's steps since its client was sent the
    weights. Clients' sizes are ignored. `Conditions` gives the clients' speeds, and without it each optimiser step
    takes a simulated second.

    Args:
        buffer: The number of updates in one step of the server.
        lr: The server's learning rate.
        exponent: How fast an update loses weight as it grows stale. With 0 it never does.
    """

    asynchronous = True

    def __init__(self, buffer: int = 10, lr: float = 1.0, exponent: float = 0.5) -> None:
        check_count("aggregator.buffer", buffer)
        check_positive("aggregator.lr", lr)
        check_range("aggregator.exponent", exponent, 0)
        self.buffer, self.lr, self.exponent = buffer, lr, exponent

    @property
    def fewest_clients(self) -> int:
        return self.buffer

    def setup(self, run: Run) -> None:
        plan = run.plan
        check_trained_encoder(plan)
        if self.buffer > plan.clients_per_round:
            raise SetupError(
                f"aggregator.buffer={self.buffer}, but only {plan.clients_per_round} clients are at work at a time. "
                "Lower it, or raise clients_per_round."
            )
        self._clock = Clock()
        self._arrivals: dict[int, float] = {}  # when each update in flight reaches the server

    def state_bytes(self, plan: Plan) -> int:
        # Only the clients at work have an update in the store.
        return plan.initial.nbytes // max(1, min(plan.clients // plan.clients_per_round, plan.rounds))

    def busy_clients(self) -> Collection[int]:
        return self._arrivals.keys()

    def aggregate(self, updates: Iterator[Update], round: Round) -> Weights | None:
        for update in updates:
            self._send_off(update, round)
        taken = sorted(self._arrivals, key=lambda client: (self._arrivals[client], client))[: self.buffer]
        self._clock.move_to(
            round, max((self._arrivals.pop(client) for client in taken), default=self._clock.now)
        )
        if not taken:
            return None
        store, mean, ages = round.run.store, RunningMean(), []
        for client in sorted(taken):
            held = store.get(client, _PART)
            store.remove(client, _PART)
            ages.append(round.number - held["round"])
            sent = held["update"].to(round.run.device)
            mean.add(Update(client, sent.flat * (1 + ages[-1]) ** -float(self.exponent), sent.buffers), 1.0)
            round.bytes_up += held["bytes"]
        round.log("fedbuff/staleness", sum(ages) / len(ages))
        round.log("fedbuff/staleness_max", max(ages))
        return round.weights.step(mean.sum * (self.lr / self.buffer), mean.buffers())

    def _send_off(self, update: Update, round: Round) -> None:
        """The update is trained, and lies in the store until it arrives. Only then does its upload count."""
        client, plan = update.client, round.run.plan
        seconds = round.seconds[client] if client in round.seconds else visit_steps(client, plan, plan.local)
        self._arrivals[client] = self._clock.now + seconds
        cost = round.uploads.pop(client, 0)
        round.bytes_up -= cost
        sent = Weights(round.weights.layout, update.delta, update.buffers)
        round.run.store.put(client, _PART, {"update": sent, "round": round.number, "bytes": cost})

    def on_evaluate(self, round: Round) -> None:
        if not round.number:
            self._clock.log_start(round)

    def state_dict(self) -> dict[str, Any]:
        return {"clock": self._clock.now, "arrivals": dict(self._arrivals)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._clock, self._arrivals = Clock(state["clock"]), dict(state["arrivals"])
