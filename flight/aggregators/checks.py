"""Refusals that several aggregators share."""

from flight.core import Plan
from flight.core.sharing import scores_frozen_encoder
from flight.errors import SetupError


def check_trained_encoder(plan: Plan) -> None:
    """For a rule that acts on deltas, which hold nothing of an encoder that only follows another."""
    if scores_frozen_encoder(plan.model):
        raise SetupError(
            f"{type(plan.aggregator).__name__} acts on trained parameters, and the encoder that is aggregated "
            "and scored has none. Use update.aggregate_encoder=online, or aggregator=fedavg."
        )
