"""`local.compile`: traced once in a process, however many modules and visits there are, and cached on disk by torch."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flight.core.contracts import allows, traits


def compile_model(model: nn.Module, batch_size: int) -> None:
    """A module that has not declared its step free of Python's side effects has only its children compiled."""
    names = traits(model).compiled_methods if allows(model, "graph") else ()
    for child in () if names else model.children():
        child.compile()
    for name in names:
        plain = getattr(model, name)
        if inspect.ismethod(plain):
            vars(model)[name] = _for_full_batches(plain, batch_size)
        elif plain is not None and allows(plain, "graph"):
            vars(model)[name] = _for_full_batches(plain.__call__, batch_size)


def _for_full_batches(plain: Callable[..., Any], batch_size: int) -> Callable[..., Any]:
    """What the compiler makes of a call must not depend on the calls before it, or a restart would change bits."""
    settings = torch._dynamo.config.patch(automatic_dynamic_shapes=False, cache_size_limit=256)
    compiled = settings(torch.compile(plain))

    def call(inputs: Tensor, *rest: Any) -> Any:
        return (compiled if len(inputs) == batch_size else plain)(inputs, *rest)

    return call
