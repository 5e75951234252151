"""Start-up checks of what a Lightning module may rely on, and a visit does not give it."""

import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from flight.client.callbacks import check_given
from flight.client.clock import LENGTHS, Clock, epochs_in_visit
from flight.client.schedulers import check_scheduler, configs_in, ticks, watches_metric
from flight.client.stand_in import StandIn
from flight.core import Plan, seeding
from flight.core.flavours import has_own
from flight.core.usercode.reach import Reach
from flight.errors import SetupError

_LOADERS = ("train_dataloader", "val_dataloader", "test_dataloader")
_OF_LOGGERS = "experiment log_metrics log_hyperparams log_graph log_dir log_image log_text log_table".split()
_CHECKPOINT_HOOKS = ("on_save_checkpoint", "on_load_checkpoint")


def check_habits(plan: Plan) -> None:
    model, local = plan.model, plan.local
    if not model.automatic_optimization and (local.clip_norm or local.accumulate > 1):
        raise SetupError(
            f"{type(model).__name__} optimises manually, so it must clip and accumulate by itself. "
            "Leave local.clip_norm and local.accumulate unset."
        )
    for callback in local.callbacks or ():
        check_given(callback, model, local)
    read = Reach([model, *(local.callbacks or ())]).names
    for text in (*_unused_hooks(model, read), *_in_eval_mode(model), *_about_time(plan, read)):
        warnings.warn(text, stacklevel=2)


def _unused_hooks(model: Any, read: set[str]) -> Iterator[str]:
    name = type(model).__name__
    if "logger" in read and not read.isdisjoint(_OF_LOGGERS):
        yield (
            f"{name} uses self.logger, which is None in a visit. Guard those lines with `if self.logger`, and log "
            "numbers with self.log: Federation(loggers=...) gets them after each round."
        )
    if loaders := [hook for hook in _LOADERS if has_own(model, hook)]:
        yield (
            f"{name}.{' and '.join(loaders)} goes unused, since the data are those given to Federation. "
            "To keep its sampler or collate function, give each client a DataLoader."
        )
    if hooks := [hook for hook in _CHECKPOINT_HOOKS if has_own(model, hook)]:
        yield (
            f"{name}.{' and '.join(hooks)} is never called, since flight writes its own checkpoints. "
            "Keep such state in a buffer, or in get_extra_state."
        )


def _in_eval_mode(model: nn.Module) -> Iterator[str]:
    """A frozen part in evaluation mode, such as a teacher, is meant to be so."""
    tops: dict[str, nn.Module] = {}
    for path, layer in model.named_modules():
        if not layer.training and not any(path.startswith(f"{top}.") for top in tops):
            tops[path] = layer
    trained = (
        path
        for path, layer in tops.items()
        if isinstance(layer, _DropoutNd) or any(each.requires_grad for each in layer.parameters())
    )
    if paths := list(trained):
        yield (
            f"{type(model).__name__} has {', '.join(paths[:3])} in eval mode, so it trains without dropout and with "
            "BatchNorm's statistics fixed, as under a plain Trainer. Pretrained models and those of a Result come "
            "that way. Unless you mean it, call .train() on the module before you give it to Federation."
        )


def _about_time(plan: Plan, read: set[str]) -> Iterator[str]:
    local, name = plan.local, type(plan.model).__name__
    data = plan.data[max(range(plan.clients), key=plan.sizes.__getitem__)]
    schedulers = _schedulers(plan, data)
    lasting = local.count or (local.keep_optimizer and plan.clients_per_round == plan.clients)
    for config in schedulers:
        check_scheduler(config, plan.model, local, data, plan.rounds if lasting else 1)
    if local.count and plan.rounds > plan.schedule_rounds and (lengths := sorted(read.intersection(LENGTHS))):
        raise SetupError(
            f"{name} reads {lengths[0]}, which counts the {plan.schedule_rounds} rounds with which the run began, so "
            f"it cannot go on to rounds={plan.rounds}. Start a run with a larger local.schedule_rounds."
        )
    if local.count or plan.rounds < 2:
        return
    if "current_epoch" in read and epochs_in_visit(local, data) == 1:
        yield (
            f"{name} reads current_epoch, which is always 0: each visit counts anew, and has one epoch. "
            'To let epochs and steps count over all rounds, use LocalTraining(count="run").'
        )
    for config in () if local.keep_optimizer or not plan.model.automatic_optimization else schedulers:
        waits = getattr(config["scheduler"], "patience", -1) + 1 if watches_metric(config) else 0
        if ticks(config, local, data, 1) <= waits + 1:
            remedy = "keep_optimizer=True" if watches_metric(config) else 'count="run"'
            yield (
                f"{name}'s {type(config['scheduler']).__name__} never changes the rate: it begins anew in each "
                f"visit, which ends before its next {config['interval']}. Use LocalTraining({remedy})."
            )


def _schedulers(plan: Plan, data: Any) -> list[dict[str, Any]]:
    """Empty if the module needs a real visit to make its optimiser. They are then checked in the first."""
    model = plan.model
    StandIn(model, training=True, **Clock.of(plan.local, data, 0, plan.schedule_rounds)._asdict())
    try:
        with seeding.seeded(0):
            return list(configs_in(model.configure_optimizers()))
    except Exception:
        return []
    finally:
        vars(model)["_trainer"] = None
