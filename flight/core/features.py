"""A training step's features and projections, view by view, for rules that add to the loss."""

from collections.abc import Sequence
from typing import Any

from lightning import LightningModule
from torch import Tensor, nn

from flight.core.rule import ClientRule
from flight.core.visit import Visit
from flight.errors import SetupError

HEAD = "head"  # the one layer whose input, not its output, is the features
_USUAL = (("encoder.backbone", "encoder.projector"), ("backbone", "projector"), ("encoder", "projector"))


def feature_paths(model: nn.Module) -> tuple[str | None, str | None]:
    """The module paths of the online backbone and of its projector, each None if there is none.

    A module whose layers have none of the usual names gives one or both paths as `feature_modules`.
    """
    layers = dict(model.named_modules(remove_duplicate=False))
    declared = getattr(model, "feature_modules", None)
    if declared is None:
        learners = [
            (path, path.removesuffix("backbone") + "projector")
            for path, layer in layers.items()
            if path.endswith(".backbone") and any(each.requires_grad for each in layer.parameters())
        ]  # such as a student's, beside its frozen teacher's
        pairs = (*_USUAL, *(learners if len(learners) == 1 else ()))
        found = ((first, second if second in layers else None) for first, second in pairs if first in layers)
        return next(found, (None, None))
    paths = [declared] if isinstance(declared, str) else list(declared)
    if len(paths) not in (1, 2) or not all(isinstance(path, str) and path in layers for path in paths):
        raise SetupError(
            f"{type(model).__name__}.feature_modules is {declared!r}. Give the whole module path of the backbone, "
            f"and then that of any projector. The outermost layers are: {_outermost(model)}."
        )
    return paths[0], paths[1] if len(paths) == 2 else None


class FeatureRule(ClientRule):
    """A rule whose `extra_loss` reads `features` or `projections`, which cost no second forward pass.

    Each call of a layer is a view, and a call on several batches joined is several. A module whose last views serve
    another purpose, as turned images do, gives the number of those that count as `feature_views`.
    """

    #: True if the rule reads `projections`, so that a module without a projector is refused.
    reads_projections = False

    def prepare(self, model: LightningModule) -> None:
        self.watches(model)

    def watches(self, model: LightningModule) -> Sequence[nn.Module]:
        backbone, projector = feature_paths(model)
        rule, name = type(self).__name__, type(model).__name__
        if self.reads_projections and projector is None:
            raise SetupError(
                f"{rule} reads a projector's output, and {name} offers none. Use a self-supervised model, or give "
                'yours the module paths of both layers, as in feature_modules = ("backbone", "projector").'
            )
        if backbone is None and not isinstance(getattr(model, HEAD, None), nn.Module):
            raise SetupError(
                f"{rule} reads a step's features, and {name} offers none: it has no layer called backbone, encoder "
                f'or head. Name the layer that gives them, as in feature_modules = ("body",). The outermost layers '
                f"are: {_outermost(model)}."
            )
        paths = [HEAD if backbone is None else backbone, *([projector] if self.reads_projections else [])]
        return [model.get_submodule(str(path)) for path in paths]

    def features(self, model: LightningModule, visit: Visit) -> list[Tensor]:
        """Return the backbone's output in this training step, as one (batch, width) tensor for each view.

        Call it in `extra_loss`. For a module without a backbone, it returns the input of the layer `head`.

        Args:
            model: The client's module.
            visit: The visit in progress.
        """
        path = feature_paths(model)[0]
        if path is not None:
            return self._views(model, visit, path, self._outputs(model, visit, path))
        calls = visit.calls[model.get_submodule(HEAD)]
        inputs = [next(iter((*call.args, *call.kwargs.values())), None) for call in calls]
        return self._views(model, visit, HEAD, inputs)

    def projections(self, model: LightningModule, visit: Visit) -> list[Tensor]:
        """Return the projector's output in this training step, as one (batch, width) tensor for each view.

        Call it in `extra_loss`, in a rule whose `reads_projections` is true.

        Args:
            model: The client's module.
            visit: The visit in progress.
        """
        path = str(feature_paths(model)[1])
        return self._views(model, visit, path, self._outputs(model, visit, path))

    def log_term(self, name: str, term: Tensor, visit: Visit) -> None:
        """Report a term of the loss, averaged over the visit as `train/loss` is.

        Args:
            name: The metric's name, which gets the prefix `train/`.
            term: The term's value in this step.
            visit: The visit in progress.
        """
        visit.recorder.add(f"train/{name}", term, visit.recorder.batch_size)

    def _outputs(self, model: nn.Module, visit: Visit, path: str) -> list[Any]:
        return [call.output for call in visit.calls[model.get_submodule(path)]]

    def _views(self, model: nn.Module, visit: Visit, path: str, passes: list[Any]) -> list[Tensor]:
        if not passes or not all(isinstance(each, Tensor) and each.ndim for each in passes):
            raise SetupError(
                f"{type(self).__name__} reads the features at {type(model).__name__}.{path}, but the training step "
                f"{'has no tensor there' if passes else 'does not call that layer'}. Name another in feature_modules."
            )
        size, views = visit.recorder.batch_size, list[Tensor]()
        for each in [each for each in passes if each.requires_grad] or passes:  # a teacher's pass is no view
            rows = each.reshape(len(each), -1)
            views += [rows] if len(rows) % size else rows.split(size)
        return views[: getattr(model, "feature_views", None)]


def _outermost(model: nn.Module) -> str:
    return ", ".join(name for name, _ in model.named_children()) or "none"
