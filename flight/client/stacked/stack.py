"""One module's tensors and optimiser state for many clients, each with a first dimension of clients."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from flight.client.live import LiveModel

Layouts = Mapping[str, Sequence[int]]  # by tensor name, its dimensions from the outermost in memory
_ALIGNED = 16  # values; the rounding of some kernels depends on where a vector begins


@dataclass
class Rows:
    """Views of some consecutive clients' tensors, and an optimiser over those."""

    tensors: dict[str, Tensor]
    buffers: dict[str, Tensor]
    optimizer: Optimizer
    counters: list[Tensor]  # Adam's


class Stack:
    """`template` is the module's own optimiser. Each of its operations is elementwise, so it serves a stack."""

    def __init__(self, live: LiveModel, template: Optimizer, size: int, layouts: Layouts) -> None:
        self._live, self.template, self._size = live, template, size
        self.names = {id(tensor): name for name, tensor in live.tensors.items()}
        self.tensors = {name: self._like(tensor, layouts.get(name)) for name, tensor in live.tensors.items()}
        self.buffers: dict[str, Tensor] = {}  # the rules'
        self.moments = {
            name: {key: torch.zeros_like(self.tensors[name]) for key in _moments(template, group)}
            for group in template.param_groups
            for name in (self.names[id(parameter)] for parameter in group["params"])
        }
        #: Adam's steps so far, by client and by parameter in the order of `moments`.
        self.counts = np.zeros((size, 0 if isinstance(template, SGD) else len(self.moments)), dtype=np.int64)
        self._places = [
            (holder, key, self.names[id(holder[key])]) for holder, key in live.snapshot.holders(self.names)
        ]
        self._gradients: dict[str, Tensor] = {}
        self._blocks: list[tuple[Tensor, int]] = []
        self._rows: dict[tuple[int, int], Rows] = {}

    def _like(self, tensor: Tensor, layout: Sequence[int] | None = None) -> Tensor:
        order = [0, *(1 + dimension for dimension in layout or layout_of(tensor))]
        return torch.empty_permuted(
            [self._size, *tensor.shape], order, dtype=tensor.dtype, device=tensor.device
        )

    def fill(self, rows: int | slice, tensors: Mapping[str, Tensor]) -> None:
        with torch.no_grad():
            for name, stacked in self.tensors.items():
                if isinstance(rows, int):
                    stacked[rows].copy_(tensors[name])
                else:  # rearranging once is faster than doing so for every client
                    stacked[rows].copy_(torch.empty_like(stacked[0]).copy_(tensors[name]))

    def fill_buffers(self, row: int, buffers: Mapping[str, Tensor]) -> None:
        for name, value in buffers.items():
            if name not in self.buffers:
                self.buffers[name] = self._like(value).zero_()
                self._rows.clear()
            self.buffers[name][row].copy_(value)

    def forget(self) -> None:
        """Zero all that must not carry over from the clients before."""
        self.counts[:] = 0
        for tensor in (*self.buffers.values(), *(t for own in self.moments.values() for t in own.values())):
            tensor.zero_()

    def deltas(self, count: int, sent: Mapping[str, Tensor], like: Tensor) -> Tensor:
        """The first `count` clients' trained parameters minus those `sent`, as (clients, parameters)."""
        deltas = self._unused_block(like)[:count, : len(like)]
        parts = deltas.split([value.numel() for value in sent.values()], dim=1) if sent else ()
        for (name, value), part in zip(sent.items(), parts, strict=True):
            torch.sub(self.tensors[name][:count], value, out=part.view(count, *value.shape))
        return deltas

    def _unused_block(self, like: Tensor) -> Tensor:
        """Memory for the deltas. Fresh memory is slow on a CPU, so a block serves again once nothing refers to it."""

        def users(block: Tensor) -> int:
            return torch._C._storage_Use_Count(block.untyped_storage()._cdata)

        for block, alone in self._blocks:
            if users(block) == alone:
                return block
        block = like.new_empty(self._size, len(like) + -len(like) % _ALIGNED)
        self._blocks = [*self._blocks[-1:], (block, users(block))]
        return block

    def gradient_memory(self, rows: Rows, parameter: Tensor) -> Tensor:
        """A lasting place for the gradient of one of these rows' parameters."""
        name = next(name for name, tensor in rows.tensors.items() if tensor is parameter)
        if name not in self._gradients:
            self._gradients[name] = torch.empty_like(self.tensors[name])
        return self._gradients[name][: len(parameter)]

    def rows(self, start: int, stop: int) -> Rows:
        if (start, stop) not in self._rows:
            self._rows[start, stop] = self._new_rows(slice(start, stop))
        return self._rows[start, stop]

    def _new_rows(self, span: slice) -> Rows:
        trained = {name: tensor.requires_grad for name, tensor in self._live.tensors.items()}
        tensors = {name: t[span].detach().requires_grad_(trained[name]) for name, t in self.tensors.items()}
        device = next(iter(tensors.values())).device
        cuda, groups = device.type == "cuda", []
        for group in self.template.param_groups:
            own = [tensors[self.names[id(parameter)]] for parameter in group["params"]]
            rate = torch.zeros((), dtype=torch.float32, device=device) if cuda else 0.0
            groups.append(
                {**group, "params": own, "lr": rate, "fused": cuda, "foreach": False, "capturable": cuda}
            )
        optimizer, counters = type(self.template)(groups), []  # type: ignore[call-arg]
        vars(optimizer)["_warned_capturable_if_run_uncaptured"] = True  # some steps are never captured
        for name, moments in self.moments.items():
            state = optimizer.state[tensors[name]] = {key: value[span] for key, value in moments.items()}
            if not isinstance(optimizer, SGD):
                counters.append(state.setdefault("step", torch.zeros((), dtype=torch.float32, device=device)))
        buffers = {name: value[span] for name, value in self.buffers.items()}
        return Rows(tensors, buffers, optimizer, counters)

    @contextmanager
    def standing_in(self, tensors: Mapping[str, Tensor]) -> Iterator[None]:
        """Have the module use these tensors. What it assigns to one of its buffers is copied into it."""
        for holder, key, name in self._places:
            holder[key] = tensors[name]
        try:
            yield
            for holder, key, name in self._places:
                if holder[key] is not tensors[name]:
                    tensors[name].copy_(holder[key].detach())
        finally:
            for holder, key, name in self._places:
                holder[key] = self._live.tensors[name]


def layout_of(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda dimension: -tensor.stride()[dimension])


def _moments(optimizer: Optimizer, group: Mapping[str, Any]) -> list[str]:
    if isinstance(optimizer, SGD):
        return ["momentum_buffer"] if group["momentum"] else []
    return ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
