"""What the compressors have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

from flight.core import Callback, Round, Run, Update
from flight.core.callback import check_only
from flight.core.finite import is_finite
from flight.errors import SetupError


class Compressor(Callback, ABC):
    """Replaces each delta by what the server would decode. Downloads, buffers and replies stay dense."""

    round_stage = "compression"

    @abstractmethod
    def compress(self, update: Update, round: Round) -> Update:
        """Compress one update. It is called for each finite update on its way to the server.

        Args:
            update: What the client would send without compression.
            round: The round in progress.

        Returns:
            The update with the `delta` that the server would decode, and with its cost in `nbytes`.
        """

    def setup(self, run: Run) -> None:
        check_only(run.plan, Compressor, "TopK or Quantize")
        aggregator, name = run.plan.aggregator, type(self).__name__
        if aggregator.per_client or aggregator.needs_whole_deltas:
            why = "has no global model" if aggregator.per_client else "counts on each delta arriving whole"
            raise SetupError(
                f"{name} cannot serve {type(aggregator).__name__}, which {why}. "
                "Set compression=none, or use another aggregator, such as fedavg."
            )
        if not len(run.weights.flat):
            raise SetupError(
                f"{name} compresses trained parameters, and none is shared. Set compression=none."
            )

    def transform_updates(self, updates: Iterator[Update], round: Round) -> Iterator[Update]:
        dense = sent = 0
        for update in updates:
            if is_finite(update.delta):  # any other must still be rejected
                update = self.compress(update, round)
            dense += update.delta.nbytes
            sent += update.delta.nbytes if update.nbytes is None else update.nbytes
            yield update
        if sent:
            round.log("compression/ratio", dense / sent)
