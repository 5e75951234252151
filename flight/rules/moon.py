"""Model-contrastive federated learning (Li et al., 2021)."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from flight.core import ClientRule, Plan, Visit
from flight.core.rule import check_single
from flight.core.sharing import auxiliary_names
from flight.core.visit import Call
from flight.core.weights import named_tensors
from flight.errors import SetupError, check_positive, check_range
from flight.rules.copies import bytes_to_keep, worth_keeping
from flight.rules.heads import find_head

STATE = "moon"  # in a client's state: its model at the end of its last accepted visit


def moon_loss(z: Tensor, z_global: Tensor, z_previous: Tensor, temperature: float = 0.5) -> Tensor:
    """Return MOON's contrastive loss, the batch's mean of −log(e^g / (e^g + e^p)).

    Here g and p are the cosines of `z` with `z_global` and with `z_previous`, divided by the temperature.

    Args:
        z: The features of the model in training, of shape (batch, width).
        z_global: The features that the received model gives for the same inputs.
        z_previous: The features that the client's previous model gives for them.
        temperature: The temperature that divides the cosines.
    """
    check_positive("temperature", temperature)
    if z.ndim != 2 or not z.shape == z_global.shape == z_previous.shape:
        shapes = ", ".join(str(tuple(each.shape)) for each in (z, z_global, z_previous))
        raise SetupError(f"moon_loss got the shapes {shapes}: give three tensors of one (batch, width).")
    wide = torch.promote_types(z.dtype, torch.float32)
    own, towards, away = (F.normalize(each.to(wide), dim=1, eps=1e-8) for each in (z, z_global, z_previous))
    return -F.logsigmoid((own * (towards - away)).sum(dim=1) / temperature).mean()


class Moon(ClientRule):
    """MOON (Li et al., 2021), which keeps a client's features near those of the global model.

    A contrastive term draws the head's input towards that of the model which was received, and away from that of the
    client's previous model. A client's first visit has no such term.

    Args:
        mu: The weight of `moon_loss` in the loss.
        temperature: The temperature that divides the cosines.
        head: The path of the layer whose input is compared, as `named_modules` spells it. A training step must call
            the module once, and through it this layer once.
    """

    fastest_loop = "graph"

    def __init__(self, mu: float = 1.0, temperature: float = 0.5, head: str = "head") -> None:
        check_range("rules.moon.mu", mu, 0)
        check_positive("rules.moon.temperature", temperature)
        self.mu = mu
        self.temperature = temperature
        self.head = head

    def prepare(self, model: LightningModule) -> None:
        find_head(model, self.head, "rules.moon.head")

    def setup(self, plan: Plan) -> None:
        check_single(self, plan, Moon, "one of them")
        if plan.aggregator.per_client:
            raise SetupError(
                f"{type(plan.aggregator).__name__} has no global model for Moon to compare with. "
                "Use another aggregator, or leave the rule out."
            )

    def state_bytes(self, plan: Plan) -> int:
        return bytes_to_keep(plan.model)

    def on_receive(self, model: LightningModule, visit: Visit) -> None:
        visit.vary(STATE in visit.state)
        visit.scratch[STATE] = []
        if STATE in visit.state:
            own = _predicting(model)
            for role, values in (("global", visit.weights), ("previous", visit.state[STATE])):
                held = {name: visit.buffer(f"moon/{role}/{name}", like=own[name]) for name in own}
                visit.scratch[STATE].append({n: t.copy_(values.get(n, own[n])) for n, t in held.items()})

    def watches(self, model: LightningModule) -> Sequence[nn.Module]:
        return model, model.get_submodule(self.head)

    def extra_loss(self, model: LightningModule, batch: Any, visit: Visit) -> Tensor | None:
        whole, head = (visit.calls.get(layer, []) for layer in self.watches(model))
        if len(whole) != 1 or len(head) != 1:
            raise SetupError(
                f"Moon needs a training step that calls the module once, as self(inputs), and through it {self.head} "
                f"once. That of {type(model).__name__} made {len(whole)} and {len(head)} such calls."
            )
        if not visit.scratch[STATE]:
            return None
        z = self._input(head[0].args, head[0].kwargs)
        z_global, z_previous = (self._features(model, tensors, whole[0]) for tensors in visit.scratch[STATE])
        loss = moon_loss(z, z_global, z_previous, self.temperature)
        visit.recorder.add("train/moon_loss", loss, visit.recorder.batch_size)
        return self.mu * loss if self.mu else None

    def on_send(self, model: LightningModule, visit: Visit) -> None:
        own = _predicting(model)  # what was not sent comes back in the next visit as it is now
        visit.state[STATE] = worth_keeping(own, {**own, **visit.weights}, model)

    @torch.no_grad()
    def _features(self, model: nn.Module, tensors: dict[str, Tensor], call: Call) -> Tensor:
        """The head's input when the module, in evaluation mode and with these tensors, is called again."""
        seen, modes = [], [(layer, layer.training) for layer in model.modules()]
        for layer, _ in modes:  # a layer's own `eval` may do more, such as merging weights
            layer.training = False
        with model.get_submodule(self.head).register_forward_pre_hook(
            lambda _, args, kwargs: seen.append(self._input(args, kwargs)), with_kwargs=True
        ):
            torch.func.functional_call(model, tensors, call.args, call.kwargs)
        for layer, mode in modes:
            layer.training = mode
        return seen[0]

    def _input(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        z = next(iter((*args, *kwargs.values())), None)
        if not isinstance(z, Tensor):
            raise SetupError(f"rules.moon.head={self.head} takes no tensor first. Name a layer that does.")
        return z.reshape(len(z), -1)


def _predicting(model: nn.Module) -> dict[str, Tensor]:
    auxiliary = auxiliary_names(model)
    return {name: tensor for name, tensor in named_tensors(model).items() if name not in auxiliary}
