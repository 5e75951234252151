"""Notes the calls of some layers, so that a rule can use a step's features without a second pass."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from flight.core.visit import Call


@contextmanager
def watched(layers: Iterable[nn.Module]) -> Iterator[dict[nn.Module, list[Call]]]:
    calls: dict[nn.Module, list[Call]] = {layer: [] for layer in layers}

    def note(layer: nn.Module, *call: Any) -> None:
        calls[layer].append(Call(*call))

    with ExitStack() as hooks:
        for layer in calls:
            hooks.enter_context(layer.register_forward_hook(note, with_kwargs=True))
        yield calls
