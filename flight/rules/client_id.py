"""The client-id loss, or user verification (Louizos et al., 2024)."""

from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F

from flight.core import Plan, Visit
from flight.core.features import HEAD, FeatureRule, feature_paths
from flight.core.rule import ADDED, check_single
from flight.errors import SetupError, check_count, check_positive, check_range
from flight.errors.limits import check_weights
from flight.models.heads import SMALL_HEADS, mlp_head
from flight.models.losses import widened

NAME = "client_id"
PUBLISHED_HEAD = (2048, 128)


def client_id_loss(u: Tensor, prototypes: Tensor, client: int, temperature: float = 1.0) -> Tensor:
    """Return the cross-entropy of telling a client from the cosines of its embeddings with all clients' prototypes.

    Args:
        u: The embeddings of one client's inputs, of shape (batch, width).
        prototypes: One vector for each client, of shape (clients, width). Only this client's gets a gradient.
        client: This client's id, counted from 0.
        temperature: The temperature that divides the cosines.
    """
    check_positive("temperature", temperature)
    if u.ndim != 2 or prototypes.ndim != 2 or u.shape[1] != prototypes.shape[1]:
        raise SetupError(
            f"client_id_loss got the shapes {tuple(u.shape)} and {tuple(prototypes.shape)}: "
            "give (batch, width) and (clients, width)."
        )
    check_range("client", client, 0, len(prototypes) - 1)
    return _loss(u, prototypes, torch.arange(len(prototypes), device=u.device) == client, temperature)


def _loss(u: Tensor, prototypes: Tensor, own: Tensor, temperature: float) -> Tensor:
    """`own` marks the client's row. As a tensor, it lets one replayed step serve all clients."""
    with torch.autocast(u.device.type, enabled=False):
        u = widened(u)
        rows = torch.where(own[:, None], prototypes, prototypes.detach()).to(u.dtype)
        logits = F.normalize(u, dim=1) @ F.normalize(rows, dim=1).T / temperature
        return -(logits.log_softmax(dim=1) * own).sum(dim=1).mean()


class ClientHead(nn.Module):
    def __init__(self, width: int, hidden: int, out: int, clients: int) -> None:
        super().__init__()
        self.projector = mlp_head(width, hidden, out)
        self.prototypes = nn.Parameter(F.normalize(torch.randn(clients, out), dim=1))


class ClientID(FeatureRule):
    """Adds a shared head that learns to tell which client an input belongs to (Louizos et al., 2024).

    The head reads the backbone's features, and the module's optimiser must cover it.

    Args:
        weight: The weight in the loss of `client_id_loss`, which is summed over the views.
        temperature: The temperature that divides the cosines.
        hidden: The head's hidden width. By default it is 2048, or 256 on fewer than 512 features.
        out: The head's output width. By default it is 128, or 64 on fewer than 512 features.
        width: The length of the features. By default it is the backbone's `width`, or else what the next dense layer
            takes.
    """

    fastest_loop = "graph"

    def __init__(
        self,
        weight: float = 1.0,
        temperature: float = 1.0,
        hidden: int | None = None,
        out: int | None = None,
        width: int | None = None,
    ) -> None:
        check_range("rules.client_id.weight", weight, 0)
        check_positive("rules.client_id.temperature", temperature)
        for name, size in (("hidden", hidden), ("out", out), ("width", width)):
            check_count(f"rules.client_id.{name}", 1 if size is None else size)
        self.weight, self.temperature = weight, temperature
        self.hidden, self.out, self.width = hidden, out, width

    def added_layers(self, model: LightningModule, clients: int) -> dict[str, nn.Module]:
        if clients < 2:
            raise SetupError("ClientID tells clients apart, and there is only one. Leave the rule out.")
        width = self.width or _width(model)
        usual = PUBLISHED_HEAD if width >= 512 else SMALL_HEADS
        hidden, out = self.hidden or usual[0], self.out or usual[1]
        check_weights(
            f"rules.client_id.hidden={hidden} and out={out}", (width + out) * hidden + clients * out
        )
        return {NAME: ClientHead(width, hidden, out, clients)}

    def setup(self, plan: Plan) -> None:
        check_single(self, plan, ClientID, "one of them")
        if plan.aggregator.per_client:
            raise SetupError(
                f"{type(plan.aggregator).__name__} has no global model in which clients could share ClientID's head. "
                "Use another aggregator, or leave the rule out."
            )

    def on_receive(self, model: LightningModule, visit: Visit) -> None:
        marks = _head(model).prototypes.new_empty(len(_head(model).prototypes), dtype=torch.bool)
        visit.buffer(NAME, like=marks)[visit.client] = True

    def extra_loss(self, model: LightningModule, batch: Any, visit: Visit) -> Tensor | None:
        head, views = _head(model), self.features(model, visit)
        if views[0].shape[1] != head.projector[0].in_features:
            raise SetupError(
                f"ClientID's head takes {head.projector[0].in_features} features, but {type(model).__name__} gives "
                f"{views[0].shape[1]}. Set rules.client_id.width={views[0].shape[1]}."
            )
        terms = [
            _loss(head.projector(h), head.prototypes, visit.buffers[NAME], self.temperature) for h in views
        ]
        self.log_term("client_id_loss", loss := torch.stack(terms).sum(), visit)
        return self.weight * loss if self.weight else None

    def on_send(self, model: LightningModule, visit: Visit) -> None:
        if f"{ADDED}.{NAME}.prototypes" not in visit.stepped_names(model):
            raise SetupError(
                f"The optimiser of {type(model).__name__} leaves out the head that ClientID adds. Build it from "
                f"self.parameters(), or give it self.{ADDED}.parameters() too."
            )


def _head(model: nn.Module) -> Any:
    return model.get_submodule(f"{ADDED}.{NAME}")


def _width(model: nn.Module) -> int:
    backbone, projector = feature_paths(model)
    if backbone is not None and isinstance(
        width := getattr(model.get_submodule(backbone), "width", None), int
    ):
        return width
    following = dict(model.named_modules(remove_duplicate=False)).get(projector or HEAD, nn.Identity())
    for layer in following.modules():
        if isinstance(layer, nn.Linear):
            return layer.in_features
    raise SetupError(
        f"ClientID cannot tell how many features {type(model).__name__} gives. Set rules.client_id.width."
    )
