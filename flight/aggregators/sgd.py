"""How far SGD moves in a visit, which SCAFFOLD and FedNova must know."""

from collections.abc import Iterable
from typing import Any, NoReturn

from torch.optim import SGD, Optimizer
from torch.utils._pytree import tree_leaves

from flight.core import ClientRule, LocalTraining, Plan, Visit
from flight.errors import SetupError


def reach(rates: Iterable[float], momentum: float) -> float:
    """How far steps at these rates go along a constant gradient of 1: Σ rate_k (1 − momentum^k) / (1 − momentum)."""
    total = velocity = 0.0
    for rate in rates:
        velocity = momentum * velocity + 1
        total += rate * velocity
    return total


class CountsSteps(ClientRule):
    """A rule whose sums hold only for one plain SGD that starts each visit without momentum."""

    method: str  # what refusals call it

    def setup(self, plan: Plan) -> None:
        for client in range(1 if plan.same_model else plan.clients):
            model = plan.new_model(client)
            try:
                found = tree_leaves(model.configure_optimizers())
            except Exception:  # it needs a Trainer, and is checked in the first visit
                continue
            optimizers = {id(leaf): leaf for leaf in found if isinstance(leaf, Optimizer)}
            self.checked_groups(optimizers.values(), plan.local)

    def momentum(self, visit: Visit) -> float:
        """That of the optimiser which has trained in this visit."""
        return float(self.checked_groups(visit.optimizers.values(), visit.local)[0]["momentum"])

    def checked_groups(self, optimizers: Iterable[Optimizer], local: LocalTraining) -> list[dict[str, Any]]:
        """The parameter groups of the only optimiser."""
        found = list(optimizers)
        if [type(optimizer) for optimizer in found] != [SGD]:
            names = " and ".join(type(optimizer).__name__ for optimizer in found) or "no optimiser"
            self.refuse(names, "Use one torch.optim.SGD, as local.optimizer=sgd does")
        groups = found[0].param_groups
        for option in ("nesterov", "dampening"):
            if any(group[option] for group in groups):
                self.refuse(f"SGD with {option}", "Turn that off")
        if len({group["momentum"] for group in groups}) > 1:
            self.refuse("parameter groups that differ in momentum", "Give them the same")
        if "max_momentum" in groups[0]:
            self.refuse("a scheduler that changes the momentum", "Give it cycle_momentum=False")
        if local.keep_optimizer and groups[0]["momentum"]:
            self.refuse("momentum that is kept between visits", "Unset local.keep_optimizer or the momentum")
        return groups

    def refuse(self, found: str, remedy: str) -> NoReturn:
        raise SetupError(
            f"{self.method} works out how far plain SGD moves in a visit, and cannot do so for {found}. "
            f"{remedy}, or choose another aggregator."
        )
