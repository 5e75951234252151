"""A module that serves client after client without remembering any of them."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from flight.client.compiling import compile_model
from flight.client.snapshot import Snapshot
from flight.client.thawing import Thawing
from flight.core import LocalTraining
from flight.core.batches import TRANSFERS
from flight.core.contracts import ReceivesWeights, offers
from flight.core.copying import scratch_names
from flight.core.rule import overrides
from flight.core.weights import Layout, Weights, named_tensors
from flight.errors import SetupError

ATTACHED = ("log", "_trainer", *TRANSFERS)  # what a loop sets on the module


class LiveModel:
    """Owns one module on a device. `load` makes it a given client's, whatever was done to it before."""

    def __init__(self, model: LightningModule, device: torch.device, local: LocalTraining) -> None:
        self.model = model.to(device)
        self.greets = offers(model, ReceivesWeights)
        if local.compile:
            compile_model(model, local.batch_size)
        self.tensors = named_tensors(model)
        self.fresh = {name: tensor.detach().clone() for name, tensor in self.tensors.items()}
        self._memory = {name: tensor.data for name, tensor in self.tensors.items()}
        self._parameters = [(p, p.data, p.requires_grad) for p in model.parameters()]
        self.with_extra = {
            path: module
            for path, module in model.named_modules()
            if overrides(module, nn.Module, "get_extra_state")
        }
        self.snapshot = Snapshot([model, *map(vars, model.parameters())], self.tensors.values())
        self._registers = [r for m in model.modules() for r in (m._parameters, m._buffers, m._modules)]
        self._as_built = self._registered()
        self._modes = [(layer, layer.training) for layer in model.modules()]
        self.thawing = Thawing(model)
        self._scratch = scratch_names(model)
        self._unsent: dict[Layout, list[str]] = {}

    def load(self, weights: Weights, private: Mapping[str, Tensor], extra: Mapping[str, Any]) -> None:
        self.snapshot.restore()
        for parameter, memory, trained in self._parameters:
            parameter.grad = None
            if parameter.data_ptr() != memory.data_ptr():  # the module assigned to `.data`
                parameter.data = memory
            if parameter.requires_grad != trained:
                parameter.requires_grad_(trained)
        if weights.layout not in self._unsent:
            weights.check_fit(self.tensors, type(self.model).__name__)
            self._unsent[weights.layout] = [name for name in self.tensors if name not in weights]
        for name, value in weights.parameters.items():
            self._memory[name].copy_(value)
        with torch.no_grad():
            for name, value in weights.buffers.items():
                self.tensors[name].copy_(value)
            for name in self._unsent[weights.layout]:
                self.tensors[name].copy_(private.get(name, self.fresh[name]))
        for path, state in extra.items():
            self.with_extra[path].set_extra_state(state)

    def set_modes(self) -> None:
        """Put each layer in the mode in which it trains."""
        for layer, mode in self._modes:
            layer.training = mode

    def read(self, sent: Weights) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]:
        """Copies of the delta, the shared buffers, and the other tensors that are not fresh."""
        now = self.tensors if self._registered() == self._as_built else named_tensors(self.model)
        self._check_shapes(now)
        delta = sent.subtract_from([now[name] for name in sent.layout.names])
        buffers = {
            name: now[name].detach().clone(memory_format=torch.contiguous_format) for name in sent.buffers
        }
        private = {
            name: now[name].detach().clone(memory_format=torch.contiguous_format)
            for name in self._unsent[sent.layout]
            if name in now and now[name].shape == self.fresh[name].shape
            if not torch.equal(now[name], self.fresh[name])
        }
        return delta, buffers, private

    def changed(self) -> list[str]:
        """The attributes that are not as the module was built, apart from those that a loop sets."""
        thawed = [
            "requires_grad"
            for parameter, _, trained in self._parameters
            if parameter.requires_grad != trained
        ]
        return thawed + self.snapshot.changed(but=(*ATTACHED, *self._scratch))

    def extra_state(self) -> dict[str, Any]:
        return {path: module.get_extra_state() for path, module in self.with_extra.items()}

    def _registered(self) -> list[int]:
        """Tells, faster than a walk over the module, whether a tensor or a layer was added or replaced."""
        return [id(entry) for register in self._registers for entry in register.values()]

    def _check_shapes(self, now: dict[str, Tensor]) -> None:
        """Only a buffer that is left out of `state_dict`, and so is a mere cache, may appear or change shape."""
        odd = [n for n, tensor in now.items() if n not in self.fresh or tensor.shape != self.fresh[n].shape]
        if odd and (saved := sorted(self.model.state_dict().keys() & odd)):
            raise SetupError(
                f"{type(self.model).__name__} made or reshaped {', '.join(saved[:3])} while it trained. "
                "Create every parameter and buffer, in its final shape, in __init__."
            )
