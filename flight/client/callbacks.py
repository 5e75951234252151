"""Which of Lightning's callbacks can work in a visit."""

import warnings
from collections.abc import Iterator
from typing import Any

from flight.client.schedulers import names_validation
from flight.core import LocalTraining
from flight.core.flavours import has_own, lightning_of
from flight.errors import SetupError

_NEED_A_LOGGER = {
    "LearningRateMonitor": "Each round logs train/lr already.",
    "DeviceStatsMonitor": "W&B records the devices' use.",
}
_IDLE = {
    "Checkpoint": "Give Federation an `output`, which is checkpointed after every round.",
    "ProgressBar": "flight shows the rounds' progress itself.",
    "ModelSummary": "Print the module instead.",
}
_NEED_THE_PAST = {"StochasticWeightAveraging", "BackboneFinetuning", "GradientAccumulationScheduler"}


def check_given(callback: Any, model: Any, local: LocalTraining) -> None:
    """One of `local.callbacks`, which is refused even if it would only be useless."""
    name, lightning = type(callback).__name__, lightning_of(callback)
    if lightning is not lightning_of(model):
        raise SetupError(
            f"{name} comes from {lightning.__name__} and {type(model).__name__} from {lightning_of(model).__name__}, "
            "which no Trainer can mix. Import both from one package."
        )
    for text, _ in _problems(callback, local):
        raise SetupError(f"{name} {text}")
    scoring = [hook for hook in vars(lightning.Callback) if hook.startswith(("on_validation", "on_test"))]
    own = [hook for hook in scoring if has_own(callback, hook)]
    if own and not type(callback).__module__.startswith(lightning.__name__):
        warnings.warn(
            f"{name}.{own[0]} is never called, since local.callbacks serve training alone. "
            "Callbacks from the module's configure_callbacks are also called when it is scored.",
            stacklevel=2,
        )


def check_brought(callback: Any, model: Any, local: LocalTraining) -> Iterator[str]:
    """One from the module's `configure_callbacks`, which is refused only if it would fail. Yields the warnings."""
    for text, fails in _problems(callback, local):
        text = f"{type(model).__name__}'s {type(callback).__name__} {text}"
        if fails:
            raise SetupError(text)
        yield text


def _problems(callback: Any, local: LocalTraining) -> Iterator[tuple[str, bool]]:
    """Each with whether the visit would go wrong."""
    package = f"{lightning_of(callback).__name__}."
    kinds = {kind.__name__ for kind in type(callback).__mro__ if kind.__module__.startswith(package)}
    for kind, remedy in (_NEED_A_LOGGER | _IDLE).items():
        if kind in kinds:
            yield f"cannot work in a visit. {remedy}", kind in _NEED_A_LOGGER
    if local.count and kinds & _NEED_THE_PAST:
        yield (
            "begins anew in each visit, so it cannot follow the epochs of local.count=run. "
            "Leave it out, or let it work within each visit with local.count=visit.",
            True,
        )
    if "EarlyStopping" in kinds and names_validation(callback.monitor):
        yield (
            f"watches {callback.monitor}, but visits run no validation. To stop the whole run, pass "
            "flight.evaluation.EarlyStopping in Federation(callbacks=...).",
            False,  # it raises by itself if it misses the value
        )
