"""Runs one job, a visit or a query, as a pure function of what the job holds."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from lightning import LightningModule

from flight.client.lean_loop import train_lean
from flight.client.live import LiveModel
from flight.client.stand_in import StandIn
from flight.client.trainer_loop import train_with_trainer
from flight.client.training import Training
from flight.core import ClientRule, LocalTraining, Plan, Update, Visit, seeding, signals
from flight.core.batches import place
from flight.core.codec import copy_to, map_tensors, tensors_in
from flight.core.finite import is_finite, stayed_finite
from flight.core.messages import Job
from flight.core.rule import overrides
from flight.core.visit import EXTRA, OPTIMIZER, PRIVATE
from flight.errors import FlightError, RunError, SetupError

LIVE_MODELS = 8  # modules kept built when clients differ


@dataclass(frozen=True)
class Brief:
    """The part of a plan that a worker needs."""

    seed: int
    schedule_rounds: int
    data: Sequence[Any]
    local: LocalTraining
    precision: str
    new_model: Callable[[int], LightningModule]
    same_model: bool
    rules: Sequence[ClientRule]

    @classmethod
    def of(cls, plan: Plan) -> "Brief":
        return cls(**{name: getattr(plan, name) for name in cls.__dataclass_fields__})


class Worker:
    """`check` is called before each batch, and raises if the work should be abandoned."""

    def __init__(self, brief: Brief, device: torch.device) -> None:
        self.brief, self.device = brief, device
        self.check: Callable[[], None] = signals.check
        self._rules_receive = any(overrides(rule, ClientRule, "on_receive") for rule in brief.rules)
        self._models: OrderedDict[int, LiveModel] = OrderedDict()

    def run(self, job: Job) -> Any:
        try:
            live, visit = self._receive(job)
            return self._train(live, visit) if job.rule is None else self._answer(live, visit, job.rule)
        except SetupError as error:
            raise SetupError(f"{job}: {error}") from error
        except FlightError:
            raise
        except Exception as error:
            raise RunError(f"{job} failed with {type(error).__name__}: {error}") from error

    def _receive(self, job: Job) -> tuple[LiveModel, Visit]:
        brief, device, client = self.brief, self.device, job.client or 0
        self.check()
        key = 0 if brief.same_model else client
        live = self._models.pop(key, None) or LiveModel(brief.new_model(key), device, brief.local.compile)
        self._models[key] = live
        if len(self._models) > LIVE_MODELS:
            self._models.popitem(last=False)
        visit = Visit(
            client=job.client,
            round=job.round,
            seed=brief.seed,
            data=None if job.client is None else place(brief.data[client], device),
            weights=job.weights.to(device),
            state=_received(job.state, device),
            messages=map_tensors(job.messages, lambda tensor: tensor.to(device)),
            local=brief.local,
            schedule=(job.round - 1, brief.schedule_rounds),
            device=device,
        )
        live.load(visit.weights, visit.state.get(PRIVATE, {}), visit.state.get(EXTRA, {}))
        # Training seeds the global generators again, so only what may run before it needs this.
        prepares = brief.local.loop != "lean" or job.rule is not None or self._rules_receive or live.greets
        if prepares or live.snapshot.generators:
            seed = seeding.derive(brief.seed, "receive", job.round, client)
            seeding.seed_globals(seed, device)
            live.snapshot.reseed(seed)
        return live, visit

    def _train(self, live: LiveModel, visit: Visit) -> Update:
        model, rules = live.model, self.brief.rules
        with torch.no_grad():
            if live.greets:
                model.on_weights_received(PRIVATE not in visit.state)  # type: ignore[operator]
            for rule in rules:
                rule.on_receive(model, visit)
        training = Training(model, visit, rules, self.check)
        with torch.enable_grad():
            (train_lean if visit.local.loop == "lean" else train_with_trainer)(training, self.brief.precision)
        training.finish()
        with torch.no_grad():
            for rule in rules:
                rule.on_send(model, visit)

        delta, buffers, private = live.read(visit.weights)
        visit.state.pop(PRIVATE, None)
        if extra := live.extra_state():
            visit.state[EXTRA] = extra
        finite = all(map(is_finite, tensors_in(visit.state))) and stayed_finite(private, live.fresh)
        state = copy_to(visit.state, "cpu")
        if private or live.greets:
            state[PRIVATE] = private
        assert visit.client is not None
        return Update(
            visit.client,
            delta,
            buffers,
            len(visit.data),
            training.examples,
            training.metrics(),
            state,
            finite_state=finite,
        )

    def _answer(self, live: LiveModel, visit: Visit, rule: int) -> Any:
        StandIn(live.model, training=False)
        live.model.eval()
        with torch.no_grad():
            return copy_to(self.brief.rules[rule].on_query(live.model, visit), self.device)


def _received(state: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """A copy for rules to change. The module takes its private tensors itself, and an optimiser places its own
    state: a step counter on the GPU would make every step wait."""
    places = {key: seeding.CPU if key == OPTIMIZER else device for key in state}
    return {key: value if key == PRIVATE else copy_to(value, places[key]) for key, value in state.items()}
