"""The client updates of FedU (Zhuang et al., 2021) and FedEMA (Zhuang et al., 2022)."""

from typing import Any

from lightning import LightningModule
from torch import Tensor, nn

from flight.core import ClientRule, Plan, Round, Visit
from flight.core.contracts import ReceivesWeights, offers, traits
from flight.core.rule import check_single
from flight.core.weights import named_tensors
from flight.errors import SetupError, check_choice, check_range
from flight.models import BYOL, MoCo
from flight.rules.blending import blend, divergence
from flight.rules.roles import Roles

STATE = "byol_update"
DEFAULT_TAU = 0.7


class BYOLUpdate(ClientRule):
    """Decides how much of its own networks a self-supervised client keeps when it receives the global ones.

    It acts from a client's second visit on. `FedEMA` and `FedU` are two of its settings. Some choices depend on the
    client's divergence, which is how far its encoder moved in its last visit.

    It serves any encoder. Outside BYOL, the encoder is all that is sent except a layer called `predictor`. If the
    predictor has a rule of its own and the module has no predictor, its projector or else its `head` follows that
    rule.

    Args:
        encoder: Which of the client's networks the aggregated encoder replaces: "online", "target", "both" or "none".
            Under "ema" and "fedema" it is blended into the online encoder, by a fixed share or by divergence.
        predictor: Which predictor the client trains on: the "global" one, its "local" one, or a blend under "ema" and
            "fedema". "dapu" takes the global one only if the divergence is below `threshold`.
        aggregate_encoder: Which encoder clients take from the server, and which is scored: "online" or "target".
        scaler: FedEMA's λ, the same for all clients. A client keeps the share min(λ × divergence, 1) of its own
            weights.
        tau: Instead of `scaler`, this gives each client a λ of its own, which is `tau` over its first divergence. If
            neither is set, it is 0.7.
        threshold: The divergence below which "dapu" takes the global predictor.
        encoder_share: The share of its own encoder that a client keeps under "ema".
        predictor_share: The share of its own predictor that a client keeps under "ema".
        divergence: What a client's trained encoder is compared with. "drift" takes the encoder with which the visit
            began, and "global" takes the next aggregate.
        norm: How that difference is measured. "conv_mean" averages its norms over the backbone's main convolution
            kernels, and "l2" is one norm over all parameters.
        selective: Whether a client that missed the previous round starts afresh from the global weights. By default
            it does under "fedema", and otherwise it does not.
    """

    fastest_loop = "graph"
    _roles = Roles()

    def __init__(
        self,
        encoder: str = "online",
        predictor: str = "global",
        *,
        aggregate_encoder: str = "online",
        scaler: float | None = None,
        tau: float | None = None,
        threshold: float = 0.4,
        encoder_share: float = 0.0,
        predictor_share: float = 0.0,
        divergence: str = "drift",
        norm: str = "conv_mean",
        selective: bool | None = None,
    ) -> None:
        check_choice("update.encoder", encoder, ("online", "target", "both", "none", "ema", "fedema"))
        check_choice("update.predictor", predictor, ("global", "local", "dapu", "ema", "fedema"))
        check_choice("update.aggregate_encoder", aggregate_encoder, ("online", "target"))
        check_choice("update.divergence", divergence, ("drift", "global"))
        check_choice("update.norm", norm, ("conv_mean", "l2"))
        check_range("update.threshold", threshold, 0)
        check_range("update.encoder_share", encoder_share, 0, 1)
        check_range("update.predictor_share", predictor_share, 0, 1)
        if encoder in ("ema", "fedema") and aggregate_encoder == "target":
            raise SetupError(
                f"update.encoder={encoder} blends online encoders: use aggregate_encoder=online."
            )
        if scaler is not None and tau is not None:
            raise SetupError(f"update.scaler={scaler} and update.tau={tau}: set only one of them.")
        check_range("update.scaler", scaler or 0, 0)
        check_range("update.tau", tau or 0, 0, 1)
        self.scales = "fedema" in (encoder, predictor)
        self.measures = self.scales or predictor == "dapu"
        for name, changed, read, needs in (
            ("scaler", scaler is not None, self.scales, "update=fedema"),
            ("tau", tau is not None, self.scales, "update=fedema"),
            ("threshold", threshold != 0.4, predictor == "dapu", "update=fedu"),
            ("encoder_share", encoder_share != 0, encoder == "ema", "update.encoder=ema"),
            ("predictor_share", predictor_share != 0, predictor == "ema", "update.predictor=ema"),
        ):
            if changed and not read:
                raise SetupError(f"update.{name} would have no effect: it needs {needs}.")
        self.encoder, self.predictor, self.aggregate_encoder = encoder, predictor, aggregate_encoder
        self.scaler, self.tau, self.threshold = scaler, DEFAULT_TAU if tau is None else tau, threshold
        self.encoder_share, self.predictor_share = encoder_share, predictor_share
        self.divergence, self.norm = divergence, norm
        self.selective = self.scales if selective is None else selective

    @property
    def only_replaces(self) -> bool:
        """Whether these settings do just what every model does without a rule, which is to take the weights sent."""
        switches = (self.encoder, self.predictor, self.aggregate_encoder, self.selective)
        return switches == ("online", "global", "online", False)

    def prepare(self, model: LightningModule) -> None:
        if isinstance(model, BYOL):
            model.target_is_shared = self.aggregate_encoder == "target"
        elif traits(model).uses_labels and traits(model).classes is not None:
            raise SetupError(
                f"This update rule is for encoders, and {type(model).__name__} is a classifier. "
                "Use update=replace, or a self-supervised model."
            )
        elif self.aggregate_encoder == "target":
            raise SetupError(
                f"update.aggregate_encoder=target needs a BYOL model, which {type(model).__name__} is not. Use online."
            )

    def setup(self, plan: Plan) -> None:
        check_single(self, plan, BYOLUpdate, "`update` or `rules` for it")
        if plan.aggregator.per_client:
            raise SetupError(
                f"{type(plan.aggregator).__name__} has no global model for an update rule to take in. "
                "Use update=replace."
            )
        name, needs_predictor = type(plan.model).__name__, self.predictor not in ("global", self.encoder)
        self._roles = roles = Roles.of(plan, needs_predictor)
        if needs_predictor and roles.predictor is None:
            raise SetupError(
                f"update.predictor={self.predictor}, but {name} has none. Use global, or a model with a predictor."
            )
        if self.encoder in ("target", "both") and not roles.target:
            raise SetupError(
                f"update.encoder={self.encoder} needs a `target` that each client keeps from visit to visit, which "
                f"{name} lacks. Use online, none, ema or fedema."
            )
        self._compared = roles.compared(plan.model, self.norm)
        if self.measures and not self._compared:
            raise SetupError(
                "update.norm=conv_mean, but the backbone has no convolutions that are sent. Use update.norm=l2."
                if roles.compared(plan.model, "l2")
                else f"{name} sends no parameter of its encoder, so none can diverge. Use update=replace."
            )

    def state_bytes(self, plan: Plan) -> int:
        return sum(t.nbytes for tensors in self._kept(plan.model).values() for t in tensors.values())

    def on_receive(self, model: Any, visit: Visit) -> None:
        own, share = visit.state.get(STATE), 0.0
        if own is not None and not (self.selective and own["round"] != visit.round - 1):
            share = min((own["scaler"] or 0.0) * own["divergence"], 1.0) if self.scales else 0.0
            self._take_encoder(model, own, share)
            self._take_predictor(model, own, share)
            if isinstance(model, MoCo):  # whose key encoder restarts from the encoder as it now is
                model.on_weights_received(False)
        elif self._roles.target:
            _overwrite(model.target, named_tensors(model.encoder))
        elif own is not None and offers(model, ReceivesWeights):
            model.on_weights_received(True)
        if self.scales:
            visit.log("update/blend", share)
        if self.measures and self.divergence == "drift":
            encoder = self._roles.tensors(model, "encoder")
            visit.scratch[STATE] = {name: encoder[name].clone() for name in self._compared}

    def on_send(self, model: Any, visit: Visit) -> None:
        scaler = visit.state.get(STATE, {}).get("scaler", self.scaler)
        visit.state[STATE] = {**self._kept(model), "round": visit.round, "scaler": scaler}
        if STATE in visit.scratch:
            drift = divergence(visit.scratch[STATE], self._roles.tensors(model, "encoder"), self.norm)
            visit.state[STATE]["divergence"] = drift

    def after_aggregate(self, state: dict[str, Any], client: int, round: Round) -> dict[str, float] | None:
        if not self.measures:
            return None
        own, prefix = state[STATE], self._roles.prefix
        if self.divergence == "global":
            frozen = round.run.plan.frozen  # which are in the aggregate as they are in every client
            held = {prefix + name: t for name, t in own["encoder"].items() if prefix + name in frozen}
            held |= round.weights
            aggregate = {name: held[prefix + name] for name in self._compared if prefix + name in held}
            own["divergence"] = divergence(aggregate, own["encoder"], self.norm)
        if self.scales and own["scaler"] is None and own["divergence"] > 0:
            own["scaler"] = self.tau / own["divergence"]
        return {f"update/{key}": own[key] for key in ("divergence", "scaler") if own[key] is not None}

    def _kept(self, model: Any) -> dict[str, dict[str, Tensor]]:
        """The networks that the weights sent will overwrite, and that are needed after that."""
        needed = {
            "encoder": self.encoder not in ("online", "both")
            or (self.measures and self.divergence == "global"),
            "target": self.aggregate_encoder == "target" and self.encoder in ("online", "none"),
            "predictor": self._roles.predictor is not None and self.predictor != "global",
        }
        return {role: self._roles.tensors(model, role) for role, is_needed in needed.items() if is_needed}

    def _take_encoder(self, model: Any, own: dict[str, Any], share: float) -> None:
        if self.aggregate_encoder == "target" and self.encoder in ("both", "online"):
            _overwrite(model.encoder, named_tensors(model.target))
        elif self.aggregate_encoder == "online" and self.encoder in ("both", "target"):
            _overwrite(model.target, named_tensors(model.encoder))
        if self.encoder not in ("online", "both"):
            share = {"fedema": share, "ema": self.encoder_share}.get(self.encoder, 1.0)
            blend(self._roles.tensors(model, "encoder"), own["encoder"], share)
        if "target" in own:
            _overwrite(model.target, own["target"])

    def _take_predictor(self, model: Any, own: dict[str, Any], share: float) -> None:
        if "predictor" in own and not (self.predictor == "dapu" and own["divergence"] < self.threshold):
            share = {"fedema": share, "ema": self.predictor_share}.get(self.predictor, 1.0)
            blend(self._roles.tensors(model, "predictor"), own["predictor"], share)


class FedEMA(BYOLUpdate):
    """FedEMA (Zhuang et al., 2022), in which a client keeps more of its own networks the further it has diverged.

    At the start of a visit, the client blends the global encoder and predictor with its own.

    Args:
        scaler: FedEMA's λ, the same for all clients. A client keeps the share min(λ × divergence, 1) of its own
            weights.
        tau: Instead of `scaler`, this gives each client a λ of its own, which is `tau` over its first divergence. If
            neither is set, it is 0.7.
        divergence: What a client's trained encoder is compared with. "drift" takes the encoder with which the visit
            began, and "global" takes the next aggregate.
        norm: How that difference is measured. "conv_mean" averages its norms over the backbone's main convolution
            kernels, and "l2" is one norm over all parameters.
        selective: Whether a client that missed the previous round starts afresh from the global weights.
    """

    fastest_loop = "graph"

    def __init__(
        self,
        *,
        scaler: float | None = None,
        tau: float | None = None,
        divergence: str = "drift",
        norm: str = "conv_mean",
        selective: bool = True,
    ) -> None:
        super().__init__(
            "fedema", "fedema", scaler=scaler, tau=tau, divergence=divergence, norm=norm, selective=selective
        )


class FedU(BYOLUpdate):
    """FedU (Zhuang et al., 2021), in which a client takes the global predictor only while it has diverged little.

    It always takes the global encoder.

    Args:
        threshold: The divergence below which the client takes the global predictor. Otherwise it keeps its own.
        divergence: What a client's trained encoder is compared with. "drift" takes the encoder with which the visit
            began, and "global" takes the next aggregate.
        norm: How that difference is measured. "conv_mean" averages its norms over the backbone's main convolution
            kernels, and "l2" is one norm over all parameters.
    """

    fastest_loop = "graph"

    def __init__(self, threshold: float = 0.4, *, divergence: str = "drift", norm: str = "conv_mean") -> None:
        super().__init__("online", "dapu", threshold=threshold, divergence=divergence, norm=norm)


def _overwrite(network: nn.Module, values: dict[str, Tensor]) -> None:
    blend(named_tensors(network), values, 1.0)
