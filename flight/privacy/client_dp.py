"""Client-level differential privacy (McMahan et al., 2018)."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flight.core import Callback, Round, Run, Update
from flight.core.callback import check_only
from flight.errors import SetupError, check_choice, check_positive, check_range
from flight.privacy import accounting
from flight.privacy.audit import Audit
from flight.privacy.refusals import check_buffers, check_plan


def clip_update(delta: Tensor, clip_norm: float) -> Tensor:
    """Return a copy of a delta, scaled down if it is too long.

    Args:
        delta: A client's delta.
        clip_norm: The largest Euclidean norm that the result may have.
    """
    check_positive("clip_norm", clip_norm)
    return _clipped(delta, clip_norm)[0].clone()


def _clipped(delta: Tensor, clip_norm: float) -> tuple[Tensor, bool]:
    """It also tells whether the delta was too long."""
    wide = (delta.cpu() if delta.is_mps else delta).double()  # a long sum of squares is too coarse in 32 bits
    norm = float(torch.linalg.vector_norm(wide))
    if norm <= clip_norm:
        return delta, False
    if math.isinf(norm):  # its squares overflow
        norm = float(torch.linalg.vector_norm(wide := wide / wide.abs().max()))
    return (wide * (clip_norm / norm)).to(delta), True


class ClientDP(Callback):
    """A callback that gives differential privacy to whole clients (McMahan et al., 2018).

    It clips each delta, adds Gaussian noise to their sum, and divides by the expected number of clients in a round,
    whatever their sizes. It needs the `Poisson` sampler. An empty round takes a step of noise, and an update with NaN
    or infinity counts as zero.

    Epsilon covers the global weights alone. It does not cover the logged metrics, who was drawn, personal models or
    tuning, and it does not hold against someone who knows the seed.

    Args:
        clip_norm: The largest Euclidean norm of one client's delta.
        noise_multiplier: The standard deviation of the noise, divided by `clip_norm`. With 0 the callback only clips.
            Give either this or `epsilon`.
        epsilon: The privacy budget for the rounds with which the run first starts, from which the noise follows.
        delta: The chance with which the guarantee may fail. Keep it well below 1 over the number of clients.
        accountant: How the rounds are added up: "rdp", or the tighter and slower "pld".
    """

    round_stage = "privacy"

    def __init__(
        self,
        clip_norm: float = 1.0,
        noise_multiplier: float | None = None,
        epsilon: float | None = None,
        delta: float = 1e-5,
        accountant: str = "rdp",
    ) -> None:
        check_positive("privacy.clip_norm", clip_norm)
        accounting.check_delta("privacy.delta", delta)
        check_choice("privacy.accountant", accountant, accounting.ACCOUNTANTS)
        if (noise_multiplier is None) == (epsilon is None):
            raise SetupError("Give exactly one of privacy.noise_multiplier and privacy.epsilon.")
        if epsilon is None:
            check_range("privacy.noise_multiplier", noise_multiplier, 0)
        else:
            check_positive("privacy.epsilon", epsilon)
        self.clip_norm, self.noise_multiplier, self.epsilon = float(clip_norm), noise_multiplier, epsilon
        self.delta, self.accountant = float(delta), accountant

    def setup(self, run: Run) -> None:
        plan = run.plan
        check_only(plan, ClientDP, "one")
        check_plan(plan)
        self._noisy = self.noise_multiplier != 0
        if self._noisy:
            accounting.library()
        self._rate, self._rounds = plan.clients_per_round / plan.clients, plan.rounds
        self._noise, self._calibrated_for = float(self.noise_multiplier or 0), 0
        self._audit = Audit(run, self)

    def on_fit_start(self, run: Run) -> None:
        if self.epsilon is not None and not self._calibrated_for:
            facts = (self._rate, self._rounds, self.delta, self.accountant)
            self._noise, self._calibrated_for = (
                accounting.dp_noise_multiplier(self.epsilon, *facts),
                self._rounds,
            )
        self._warned = False
        self._audit.begin(self._noisy)

    def supervise(self, callback: Callback, round: Round) -> AbstractContextManager[None]:
        return self._audit.watching(callback, round)

    def supervise_transform(
        self, callback: Callback, transform: Callable[[Any], Any], round: Round, given: Any
    ) -> Any:
        return self._audit.transforming(callback, transform, round, given)

    def transform_updates(self, updates: Iterator[Update], round: Round) -> Iterator[Update]:
        # It forms the sum itself, so that nothing can come between the clip and the noise.
        self._sum, shortened, awaited = torch.zeros_like(round.weights.flat), [], set(round.present)
        for update in updates:
            if update.client not in awaited:
                raise SetupError(
                    f"A callback passed on an update of client {update.client} that is a second one, or was not "
                    "drawn. Under privacy, `transform_updates` may give at most one for each that it gets."
                )
            awaited.remove(update.client)
            check_buffers(update, round.weights)
            delta, was_long = _clipped(update.delta, self.clip_norm)
            self._sum += delta
            shortened.append(was_long)
            yield replace(update, delta=delta)
        if shortened:
            round.log("privacy/clipped", sum(shortened) / len(shortened))
        elif round.rejected and not self._warned:
            self._warned = True
            warnings.warn(
                f"Every update of round {round.number} held NaN or infinity, and counts as zero. "
                "Lower the learning rate or the noise, or set local.clip_norm.",
                stacklevel=2,
            )

    def transform_mean(self, delta: Tensor, round: Round) -> Tensor:
        total = self._sum
        if self._noise:
            noise = round.rng("privacy noise").standard_normal(len(total)) * (self._noise * self.clip_norm)
            total = total + torch.from_numpy(noise).to(total.dtype).to(total.device)
        round.log("privacy/noise_multiplier", self._noise)
        return total / round.run.plan.clients_per_round

    def on_evaluate(self, round: Round) -> None:
        if (epsilon := self._report(round.run, round.number)) is not None:
            round.log("privacy/epsilon", epsilon)

    def on_round_end(self, round: Round) -> None:
        self._audit.end_round(round)
        if self._report(round.run, round.number if round.evaluated else None) is None:
            round.row.pop("privacy/epsilon", None)

    def on_fit_end(self, run: Run) -> None:
        self._audit.look_between_rounds()
        self._report(run, max(len(run.rows) - 1, 0))

    def _report(self, run: Run, rounds: int | None) -> float | None:
        """Put in the summary what `rounds` spend. Without them it has no epsilon, and so never one that is too low."""
        epsilon, doubt = None, self._audit.doubt
        if self._noisy and not doubt and rounds is not None:
            epsilon = accounting.dp_epsilon(self._noise, self._rate, rounds, self.delta, self.accountant)
        run.summary["privacy"] = {
            "epsilon": epsilon,
            "delta": self.delta,
            "accountant": self.accountant,
            "noise_multiplier": self._noise,
            **({"withheld": doubt} if doubt and self._noisy else {}),
        }
        return epsilon

    def state_dict(self) -> dict[str, Any]:
        return {"noise_multiplier": self._noise, "rounds": self._calibrated_for, "doubt": self._audit.doubt}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if 0 < state["rounds"] < self._rounds:
            raise SetupError(
                f"This run's noise spends privacy.epsilon={self.epsilon} in {state['rounds']} rounds, which was fixed "
                f"when it began, so it cannot go on to rounds={self._rounds}. Name another `output`. A run that "
                "is given privacy.noise_multiplier instead can be extended."
            )
        self._noise, self._calibrated_for = state["noise_multiplier"], state["rounds"]
        self._audit.doubt = state["doubt"]
