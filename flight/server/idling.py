"""Tells whether a round changed any weight and, if it did not, the likely cause."""

import torch
from torch import Tensor

from flight.core import Round, Update
from flight.core.sharing import auxiliary_names
from flight.core.visit import PRIVATE

_ROUNDING = 1e-6  # by which a mean of equal values may differ from them


class Movement:
    """Watches one round. It stops looking at updates as soon as one has moved, which is usually the first.

    Weights are parameters: BatchNorm's statistics or a queue go on changing in a module that learns nothing.
    """

    def __init__(self, round: Round, personal: bool) -> None:
        self._round, self._run, self._personal = round, round.run, personal
        self._before, self._flat = round.weights, round.weights.flat.clone()
        self._delta_moved = self._own_moved = False
        self._rates: set[float | None] = set()
        self._last_buffers: dict[str, Tensor] = {}

    def see(self, update: Update) -> None:
        """Take in an accepted update, before its state replaces the client's last."""
        self._last_buffers = update.buffers
        if not self._delta_moved:
            self._delta_moved = bool(update.norm or update.delta.any())
            self._rates.add(update.metrics.get("train/lr"))
        if self._personal and not self._own_moved:
            self._own_moved = self._changes_own(update)

    def _changes_own(self, update: Update) -> bool:
        """Whether a weight has changed that stays with the client, and with which it predicts."""
        plan, now = self._run.plan, update.state.get(PRIVATE, {})
        before = (self._run.store.held(update.client) or {}).get(PRIVATE, {})
        changed = (
            name for name, value in now.items() if name not in before or not _equal(value, before[name])
        )
        model = plan.model
        if not plan.same_model and not now.keys() <= model.state_dict(keep_vars=True).keys():
            model = plan.new_model(update.client)
        weights = _weight_names(model) - auxiliary_names(model)
        return any(name in weights for name in changed)

    def changed_weights(self) -> bool:
        """Ask once the round is aggregated."""
        return self._own_moved or self._changed_global() or self._changed_clients()

    def _changed_global(self) -> bool:
        now = self._run.weights
        if now.layout is not self._before.layout:
            return True
        if not _equal(now.flat, self._flat, exactly=self._delta_moved):
            return True
        others = _weight_names(self._run.plan.model) & now.buffers.keys()
        return any(not _equal(now[name], self._before[name], exactly=False) for name in others)

    def _changed_clients(self) -> bool:
        """Whether the server holds other weights for any of the round's clients than it sent them."""
        run = self._run
        if not self._delta_moved and len(run.idle_rounds) == self._round.number - 1:
            return False  # nothing has ever been learnt that the server could pass on
        marks = self._round.marks_sent.items()
        return any(not mark.equal(run.plan.aggregator.weights_for(c, run).mark()) for c, mark in marks)

    def ignored_buffer(self) -> str | None:
        """A buffer that the last client changed, if the aggregator stepped and gave no buffers at all."""
        now, before = self._run.weights, self._before
        if now is before or now.buffers is not before.buffers:
            return None
        changed = (name for name, value in self._last_buffers.items() if not _equal(value, before[name]))
        return next(changed, None)

    def cause(self) -> str:
        round = self._round
        if round.rejected and not round.accepted:
            return (
                "every update held NaN or infinity, and was rejected. "
                "Lower the learning rate or set local.clip_norm, and check the data for NaN."
            )
        if not round.accepted:
            return "no update reached the aggregator. Check the callbacks that have `transform_updates`."
        if self._delta_moved:
            return (
                f"{type(self._run.plan.aggregator).__name__} skipped it, or took a step of zero, although clients "
                f"had trained. It got {len(round.accepted)} of {len(round.present)} clients' updates: "
                "check that it needs no more in a round, and that their weights and its own rate are above zero."
            )
        if self._rates == {0}:
            return (
                "every delta is exactly zero, because the learning rate was zero. A scheduler starts anew in "
                "each visit, so a warm-up from zero may never leave it: use local.schedule or "
                "local.keep_optimizer."
            )
        return (
            "every delta is exactly zero. Check that `training_step` and `configure_optimizers` use `self` and "
            "not another module, that the loss depends on the parameters, and that the learning rate is above zero."
        )


def _weight_names(model: torch.nn.Module) -> set[str]:
    """A module without parameters to train can learn only in its buffers."""
    parameters = dict(model.named_parameters())
    trains = any(parameter.requires_grad for parameter in parameters.values())
    return {*parameters, *(() if trains else dict(model.named_buffers()))}


def _equal(a: Tensor, b: Tensor, exactly: bool = True) -> bool:
    b = b.to(a.device)
    return torch.equal(a, b) or (not exactly and torch.allclose(a, b, rtol=_ROUNDING, atol=0))
