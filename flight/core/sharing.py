"""Which of a model's tensors go to the server.

That follows from its traits. Buffers that are left out of `state_dict` are auxiliary.
"""

from collections.abc import Iterable
from itertools import chain

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from flight.core.contracts import HasEncoder, offers, traits
from flight.core.weights import named_tensors
from flight.errors import SetupError, nearest


def tensors_under(model: nn.Module, paths: Iterable[str]) -> set[str]:
    """Names of the tensors at or below whole paths: "decoder" does not match "head.decoder"."""
    every = list(
        chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    )
    known = {name for name, _ in chain(model.named_modules(remove_duplicate=False), every)}
    paths = [paths] if isinstance(paths, str) else list(paths)
    for path in paths:
        if path not in known:
            raise SetupError(
                f"{type(model).__name__} has no module or tensor {path!r}.{nearest(path, known)}"
            )
    prefixes = tuple(f"{path}." if path else "" for path in paths)
    found = {id(tensor) for name, tensor in every if f"{name}.".startswith(prefixes)}
    return {name for name, tensor in named_tensors(model).items() if id(tensor) in found}


def auxiliary_names(model: nn.Module) -> set[str]:
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    unsaved = {name for name, tensor in named_tensors(model).items() if id(tensor) not in saved}
    return unsaved | tensors_under(model, traits(model).auxiliary_modules)


def statistics_names(model: nn.Module) -> set[str]:
    """Names of BatchNorm's running statistics and counters."""
    return {
        name
        for path, module in model.named_modules()
        if isinstance(module, _BatchNorm)
        for name, _ in module.named_buffers(prefix=path)
    }


def scores_frozen_encoder(model: nn.Module) -> bool:
    """Whether the encoder that is aggregated and scored only follows another, so that no delta covers it."""
    encoder = model.evaluated_encoder if offers(model, HasEncoder) else None
    return encoder is not None and not any(parameter.requires_grad for parameter in encoder.parameters())


def frozen_names(model: nn.Module) -> set[str]:
    """Names of the shared parameters that need no gradient."""
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    return frozen & shared_names(model)


def shared_names(model: nn.Module) -> set[str]:
    shared = tensors_under(model, traits(model).shared_modules)
    return shared - tensors_under(model, traits(model).private_modules) - auxiliary_names(model)
